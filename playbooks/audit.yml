---
- name: Make the groups
  ansible.builtin.import_playbook: inventory.yml
  tags: [unproxy, unproxy_audit]

- name: Audit kube-proxy
  hosts: k8s_cluster
  strategy: linear
  gather_facts: false
  tags: [unproxy, unproxy_audit]
  roles:
    - unproxy.kube.audit
