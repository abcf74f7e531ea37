---
# The action finds our own variables by the argument specs.
- name: Read the settings
  unproxy.kube.rollout_settings:
    operation: "{{ _unproxy_operation }}"
    kubespray: "{{ _unproxy_kubespray }}"
  any_errors_fatal: true
