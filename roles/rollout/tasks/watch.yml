---
- name: Run the operator's tasks
  block:
    - name: Include unproxy_after_batch
      ansible.builtin.include_tasks: "{{ _unproxy_file }}"
      loop: "{{ query('unproxy.kube.rollout_state', 'after_batch', inventory_hostname) }}"
      loop_control:
        loop_var: _unproxy_file

    - name: Note that they passed
      unproxy.kube.rollout_note:
        which: after_batch
  rescue:
    - name: Note that they failed
      unproxy.kube.rollout_note:
        which: after_batch
        failed: unproxy_after_batch failed

- name: Pause
  vars:
    _unproxy_pause: "{{ lookup('unproxy.kube.rollout_state', 'pause') }}"
  block:
    - name: Wait
      ansible.builtin.pause:
        seconds: "{{ _unproxy_pause.seconds }}"
      when: _unproxy_pause.seconds is defined

    - name: Ask
      ansible.builtin.pause:
        prompt: Press Enter to go on, or type no to roll this batch back
      when: _unproxy_pause == 'confirm'
      register: _unproxy_answer
      failed_when: _unproxy_answer.user_input | default('no') | trim | lower not in ['', 'y', 'yes']
  rescue:
    - name: Note the answer
      unproxy.kube.rollout_note:
        which: after_batch
        failed: the operator said no

- name: Run on the nodes
  ansible.builtin.import_tasks: visit.yml
  vars:
    _unproxy_visit: after
    _unproxy_title: Probe the Services once more
