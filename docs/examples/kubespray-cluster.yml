---
# In Kubespray's folder, in place of cluster.yml, for an inventory that has no kube-proxy.
- name: Run Kubespray
  ansible.builtin.import_playbook: cluster.yml

- name: Take away the kube-proxy that it leaves running
  ansible.builtin.import_playbook: unproxy.kube.remove
  tags: [network, calico, cilium, custom_cni, kube-router]
