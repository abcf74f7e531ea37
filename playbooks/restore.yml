---
- name: Find the cluster's nodes
  ansible.builtin.import_playbook: inventory.yml
  tags: [unproxy, unproxy_restore]

- name: Check before anything changes
  hosts: k8s_cluster
  order: sorted
  strategy: linear
  gather_facts: false
  tags: [unproxy, unproxy_restore]
  tasks:
    - name: Check
      ansible.builtin.import_role:
        name: unproxy.kube.restore
        tasks_from: plan

- name: Change the nodes
  ansible.builtin.import_playbook: batches.yml
  tags: [unproxy, unproxy_restore]
