---
- name: Note the batch's hosts # noqa: run-once[task]
  unproxy.kube.rollout_note:
  run_once: true

- name: Run the operator's tasks
  block:
    - name: Include unproxy_before_batch
      ansible.builtin.include_tasks: "{{ _unproxy_file }}"
      loop: "{{ query('unproxy.kube.rollout_state', 'before_batch', inventory_hostname) }}"
      loop_control:
        loop_var: _unproxy_file

    - name: Note that they passed
      unproxy.kube.rollout_note:
        which: before_batch
  rescue:
    - name: Note that they failed
      unproxy.kube.rollout_note:
        which: before_batch
        failed: unproxy_before_batch failed

- name: Prepare
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: prepare
    _unproxy_title: Drain, and restart the replacement's agents, where asked
