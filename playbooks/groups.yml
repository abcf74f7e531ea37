---
# Kubespray makes k8s_cluster at run time. Until that is done here too, the group matches no host
# and group_vars/k8s_cluster/ is not loaded.
- name: Find the cluster's nodes
  # An empty inventory must fail too, and a play without hosts cannot.
  hosts: "{{ 'all' if groups['all'] | default([]) else 'localhost' }}"
  strategy: linear
  gather_facts: false
  tags: [always]
  vars:
    _unproxy_members:
      kube_control_plane: [kube-master]
      kube_node: [kube-node]
      calico_rr: [calico-rr]
      k8s_cluster:
        [kube_control_plane, kube_node, calico_rr, kube-master, kube-node, calico-rr, k8s-cluster]
    # Looping over only the groups that a host lacks keeps the output to a line per host.
    _unproxy_missing: >-
      {% for group, members in _unproxy_members.items()
           if group not in group_names and members | intersect(group_names) %}
      {{ group }}
      {% endfor %}
  tasks:
    - name: Make Kubespray's run-time groups
      ansible.builtin.group_by:
        key: "{{ item }}"
      loop: "{{ (_unproxy_missing or '').split() }}"
      changed_when: false

    - name: Require a host in the groups # noqa: run-once[task]
      ansible.builtin.fail:
        msg: >-
          The inventory has no host in the groups kube_control_plane or kube_node (nor in
          k8s_cluster or calico_rr). Nothing was changed.
      when: >-
        (_unproxy_members.k8s_cluster + ['k8s_cluster']) | select('in', groups)
        | map('extract', groups) | flatten | length == 0
      run_once: true
      any_errors_fatal: true
