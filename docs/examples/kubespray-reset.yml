---
# In Kubespray's folder, in place of reset.yml.
- name: Reset the cluster, but flush nothing
  ansible.builtin.import_playbook: reset.yml
  vars:
    flush_iptables: false
    kube_proxy_mode: iptables # With ipvs, Kubespray clears the whole IPVS table.

- name: Remove what kube-proxy and kubelet left
  ansible.builtin.import_playbook: unproxy.kube.reset
  tags: [reset, iptables]
