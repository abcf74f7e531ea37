---
# Some types are raw, since Ansible would refuse a blank value. The modules check them.
argument_specs:
  main:
    short_description: Clean a node's network stack after kubeadm reset
    description:
      - Removes all that kube-proxy and kubelet left, and nothing else. Needs no API server.
      - Also takes the variables of the role C(unproxy.kube.common).
    options:
      unproxy_reset_kubelet:
        description:
          - Also remove kubelet's chains. A node whose kubelet runs is then refused, and left unchanged.
          - Set it to false for a node that stays in a cluster.
        type: raw
        default: true
