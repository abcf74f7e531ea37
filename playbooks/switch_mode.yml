---
- name: Find the cluster's nodes
  ansible.builtin.import_playbook: inventory.yml
  tags: [unproxy, unproxy_switch_mode]

- name: Check before anything changes
  hosts: k8s_cluster
  order: sorted
  strategy: linear
  gather_facts: false
  tags: [unproxy, unproxy_switch_mode]
  tasks:
    - name: Check
      ansible.builtin.import_role:
        name: unproxy.kube.switch_mode
        tasks_from: plan

- name: Change the nodes
  ansible.builtin.import_playbook: batches.yml
  tags: [unproxy, unproxy_switch_mode]

- name: Change them once more, in a switch that goes by way of iptables mode
  ansible.builtin.import_playbook: batches.yml
  tags: [unproxy, unproxy_switch_mode]
