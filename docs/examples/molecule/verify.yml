---
- name: Probe the Services of every node
  ansible.builtin.import_playbook: unproxy.kube.verify
