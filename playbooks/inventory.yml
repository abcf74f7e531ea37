---
# Private: adds to the inventory what Kubespray adds at run time. It does so for hosts outside
# --limit too, since tasks are delegated to them. The importer gives the tags.
- name: Find the cluster's nodes
  # An inventory without nodes must fail, and a play without hosts cannot.
  hosts: "{{ query('unproxy.kube.inventory_additions', 'nodes') or groups['all'] or 'localhost' }}"
  strategy: linear
  gather_facts: false
  tasks:
    - name: Require a host in the groups # noqa: run-once[task]
      ansible.builtin.fail:
        msg: >-
          The inventory has no host in the groups kube_control_plane or kube_node (nor in
          k8s_cluster or calico_rr). Nothing was changed.
      when: query('unproxy.kube.inventory_additions', 'nodes') | length == 0
      run_once: true
      any_errors_fatal: true

    # Until then k8s_cluster matches no host, and group_vars/k8s_cluster/ is not loaded.
    - name: Make Kubespray's run-time groups
      ansible.builtin.add_host:
        name: "{{ item.name }}"
        groups: "{{ item.groups }}"
      loop: "{{ query('unproxy.kube.inventory_additions', 'groups') }}"
      loop_control:
        label: "{{ item.name }}"
      changed_when: false

    - name: Go through the host named bastion, if there is one
      ansible.builtin.add_host:
        name: "{{ item.name }}"
        ansible_ssh_common_args: "{{ item.arguments }}"
      loop: "{{ query('unproxy.kube.inventory_additions', 'bastion') }}"
      loop_control:
        label: "{{ item.name }}"
      changed_when: false
