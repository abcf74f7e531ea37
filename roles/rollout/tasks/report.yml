---
- name: Remove this run's binaries from the hosts
  unproxy.kube.rollout_tidy:
  loop: "{{ query('unproxy.kube.rollout_state', 'hosts_to_tidy') }}"
  loop_control:
    loop_var: _unproxy_holder
  delegate_to: "{{ _unproxy_holder }}"
  become: true

- name: Report # noqa: run-once[task]
  unproxy.kube.rollout_report:
  when: lookup('unproxy.kube.rollout_state', 'is_to_report')
  run_once: true
  any_errors_fatal: true
