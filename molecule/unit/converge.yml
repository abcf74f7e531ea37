---
- name: Run the playbook
  ansible.builtin.import_playbook: unproxy.kube.switch_mode
  vars:
    unproxy_mode: nftables
