---
- name: Judge the result with the stock programs
  hosts: kube_node
  gather_facts: false
  tasks:
    - name: The unit runs on its own config file, which has the new mode
      ansible.builtin.raw: >-
        test -z "$(systemctl show --value -p DropInPaths kube-proxy)"
        && grep -x 'mode: nftables' /etc/kube-proxy/config.yaml
        && busybox wget -qO- http://127.0.0.1:10249/proxyMode | grep nftables
      changed_when: false

    - name: Nothing of IPVS mode is left
      ansible.builtin.raw: test -z "$(ipvsadm --save --numeric; ipset list -n; ip link show type dummy)"
      changed_when: false

    - name: The Service answers
      ansible.builtin.raw: timeout 20 bash -c 'exec 3<>/dev/tcp/10.96.0.80/80 && echo hello >&3 && head -n 1 <&3'
      changed_when: false
