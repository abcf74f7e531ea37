---
- name: Purge the node
  ansible.builtin.import_role:
    name: unproxy.kube.common
    tasks_from: purge
    # Ansible would refuse a blank value. The modules check each one.
    rolespec_validate: false
  vars:
    _unproxy_kubelet: "{{ _unproxy_settings.reset_kubelet }}"

- name: Sum up
  ansible.builtin.import_role:
    name: unproxy.kube.common
    tasks_from: summary
