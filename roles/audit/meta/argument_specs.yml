---
# Some types are raw, since Ansible would refuse a blank value. The modules check them.
argument_specs:
  main:
    short_description: Show what kube-proxy has on each node, and whether it can be removed or switched
    description:
      - Changes nothing. It lists the steps that remain before a removal or a switch, and asks the
        API server about those if a control-plane host answers.
      - Each host's result of M(unproxy.kube.kube_proxy_info) is left in C(unproxy_audit_result).
    options:
      unproxy_audit_keep_mode:
        description: With C(iptables), C(ipvs) or C(nftables), count only what the other modes left.
        type: raw
        default: none
      unproxy_audit_kubelet:
        description: Count kubelet's chains too, as the role C(unproxy.kube.reset) would.
        type: raw
        default: false
  # From here on, `make role-docs` writes this file from those of the roles common and rollout.
  shared:
    short_description: The role's other variables, which it shares with other roles
    description: Set them like those of C(main). This is no task file.
    options:
      unproxy_api_host:
        description:
          - The host that talks to the API server.
          - By default each call goes to the first host of C(kube_control_plane) that answers.
        type: str
        default: ""
      unproxy_kubeconfig:
        description:
          - The kubeconfig on that host.
          - The default is C(admin.conf) in Kubespray's C(kube_config_dir), or else the modules' own.
        type: str
      unproxy_context:
        description: The kubeconfig's context, if not its current one.
        type: str
        default: ""
      unproxy_node_name:
        description:
          - The host's name as a Node.
          - The default is Kubespray's C(kube_override_hostname), or else the inventory name. If no
            Node has the inventory name, the host's Node is found by what kubelet reports of its machine.
        type: str
      unproxy_skip_checks:
        description:
          - Checks to leave out, of C(replacement), C(owner), C(dependents), C(version),
            C(inventory), C(accept_rules), C(foreign_ipvs), C(hairpin),
            C(kernel), C(probe), C(host_ports),
            C(input_rules), C(strict_arp), C(node_local_dns), C(node_ports),
            C(service_addresses), C(service_route), C(gap), C(mode_settings),
            C(saved_rules), C(conntrack_limit), C(invalid_packets),
            C(scheduling) and C(clients), C(health_checks), C(connections).
          - A check of the whole cluster is left out only if every host leaves it out.
          - C(probe) is the one before the change. The one after it is never left out.
        type: list
        elements: str
        default: []
      unproxy_kubespray:
        description:
          - Whether Kubespray manages this cluster, so that its inventory must agree with the change.
          - By default its variables, its files on the nodes or its kubeadm settings tell.
        type: bool
      unproxy_restart_agents:
        description:
          - In a removal, restart the replacement's pods that are older than its configuration,
            each just ahead of its batch.
          - Also restart those that must take over health check ports, once kube-proxy has left.
        type: bool
        default: false
      unproxy_move_felix:
        description:
          - In a switch to or from nftables mode, move Calico's Felix to the same backend.
          - With C(nftablesMode) set to C(Auto), Felix moves by itself whatever this says.
        type: bool
        default: true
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
      unproxy_saved_rules:
        description:
          - What to do about rule files that would bring kube-proxy's state back at boot.
          - If it is not set, a removal or a switch refuses a node that has one, and a reset warns.
        type: str
        choices: [warn, purge]
      unproxy_report:
        description:
          - A JSON file on the controller for the outcome of a rollout or an audit, a failed one too.
        type: path
        default: ""
