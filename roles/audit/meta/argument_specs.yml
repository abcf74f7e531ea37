---
# Some types are raw, since Ansible would refuse a blank value. The modules check them.
argument_specs:
  main:
    short_description: Show in one table what kube-proxy has on each node
    description:
      - Changes nothing. It also tells what a removal or a switch would break, and asks the API
        server about that if a control-plane host answers.
      - Each host's result of M(unproxy.kube.kube_proxy_info) is left in C(unproxy_audit_result).
      - Also takes the ranges of the role C(unproxy.kube.common).
    options:
      unproxy_audit_keep_mode:
        description: With C(iptables), C(ipvs) or C(nftables), count only what the other modes left.
        type: raw
        default: none
      unproxy_audit_kubelet:
        description: Count kubelet's chains too, as the role C(unproxy.kube.reset) would.
        type: raw
        default: false
