---
- name: Make the groups
  ansible.builtin.import_playbook: groups.yml

- name: Audit kube-proxy
  hosts: k8s_cluster
  strategy: linear
  gather_facts: false
  tags: [unproxy, unproxy_audit]
  roles:
    - unproxy.kube.audit
