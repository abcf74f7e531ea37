---
# The operator's task files that _unproxy_which names.
- name: Run the operator's tasks
  block:
    - name: Include unproxy_{{ _unproxy_which }}
      ansible.builtin.include_tasks: "{{ _unproxy_file }}"
      loop: "{{ query('unproxy.kube.rollout_state', 'task_files', _unproxy_which) }}"
      loop_control:
        loop_var: _unproxy_file
      vars:
        unproxy_batch_outcome: "{{ lookup('unproxy.kube.rollout_state', 'state') }}" # noqa: var-naming[no-role-prefix]
        unproxy_target_mode: "{{ lookup('unproxy.kube.rollout_state', 'target_mode') }}" # noqa: var-naming[no-role-prefix]

    - name: Note that they passed
      unproxy.kube.rollout_note:
        which: "{{ _unproxy_which }}"
      when: lookup('unproxy.kube.rollout_state', 'takes_part', _unproxy_which)
  rescue:
    - name: Note that they failed
      unproxy.kube.rollout_note:
        which: "{{ _unproxy_which }}"
        failed: unproxy_{{ _unproxy_which }} failed
