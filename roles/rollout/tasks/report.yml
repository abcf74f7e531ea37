---
- name: Remove what this run has left on the hosts
  unproxy.kube.rollout_tidy:
  loop: "{{ query('unproxy.kube.rollout_state', 'hosts_to_tidy') }}"
  loop_control:
    loop_var: _unproxy_holder
  delegate_to: "{{ _unproxy_holder }}"
  become: true
  timeout: 0

- name: Give the outcome to Ansible's statistics # noqa: run-once[task]
  ansible.builtin.set_stats:
    data:
      unproxy: "{{ lookup('unproxy.kube.rollout_state', 'stats') }}"
    aggregate: false
  run_once: true

- name: Report # noqa: run-once[task]
  unproxy.kube.rollout_report:
  run_once: true
  any_errors_fatal: true
  timeout: 0
