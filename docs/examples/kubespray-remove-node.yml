---
# In Kubespray's folder, in place of remove-node.yml. Give it -e node=NAME as usual.
- name: Remove the node, but flush nothing
  ansible.builtin.import_playbook: remove-node.yml
  vars:
    flush_iptables: false
    kube_proxy_mode: iptables # With ipvs, Kubespray clears the whole IPVS table.

- name: Reach the nodes as Kubespray does
  ansible.builtin.import_playbook: unproxy.kube.groups

- name: Remove what kube-proxy and kubelet left
  hosts: "{{ node | default('!all') }}"
  strategy: linear
  gather_facts: false
  tags: [reset, iptables, unproxy, unproxy_reset]
  roles:
    - role: unproxy.kube.reset
      when: reset_nodes | default(true) | bool
