---
- name: Remove kube-proxy
  ansible.builtin.import_playbook: unproxy.kube.remove
