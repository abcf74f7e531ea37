---
- name: Make the groups
  ansible.builtin.import_playbook: inventory.yml
  tags: [unproxy, unproxy_reset]

- name: Remove what kube-proxy and kubelet left
  hosts: k8s_cluster
  strategy: linear
  gather_facts: false
  tags: [unproxy, unproxy_reset]
  roles:
    - unproxy.kube.reset
