---
- name: Put kube-proxy back
  ansible.builtin.import_playbook: unproxy.kube.restore
