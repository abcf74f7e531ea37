---
# Some types are raw, since Ansible would refuse a blank value. The modules check them.
argument_specs:
  main:
    short_description: Clean a node's network stack after kubeadm reset
    description:
      - Removes all that kube-proxy and kubelet left, and nothing else. Needs no API server.
    options:
      unproxy_reset_kubelet:
        description:
          - Also remove kubelet's chains. A node whose kubelet runs is then refused, and left unchanged.
          - Set it to false for a node that stays in a cluster.
        type: raw
        default: true
  # From here on, `make role-docs` writes this file from those of the roles common and rollout.
  shared:
    short_description: The role's other variables, which it shares with other roles
    description: Set them like those of C(main). This is no task file.
    options:
      unproxy_exclude_cidrs:
        description: IPVS services, addresses and flows in these ranges always stay.
        type: list
        elements: str
        default: []
      unproxy_shared_cidrs:
        description:
          - Ranges shared with another balancer, where only what kube-proxy's ipsets list is removed.
          - The default is Kubespray's C(kube_proxy_exclude_cidrs) and C(kube_vip_address).
        type: list
        elements: str
      unproxy_service_cidrs:
        description:
          - Ranges whose IPVS services are kube-proxy's even where its sets and kube-ipvs0 are gone.
          - The default is Kubespray's C(kube_service_addresses) and C(kube_service_addresses_ipv6)
            where they are set, unless C(kube_router_run_service_proxy) is true.
        type: list
        elements: str
      unproxy_conntrack:
        description: Which conntrack flows to the removed Services are deleted.
        type: str
        choices: [udp, all, none]
        default: udp
      unproxy_saved_rules:
        description:
          - What to do about rule files that would bring kube-proxy's state back at boot.
          - If it is not set, a removal or a switch refuses a node that has one, and a reset warns.
        type: str
        choices: [warn, purge]
      unproxy_wait_timeout:
        description: Seconds that a node waits for kube-proxy to exit or to sync, or for a busy ruleset.
        type: int
        default: 30
