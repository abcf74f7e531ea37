---
argument_specs:
  main:
    short_description: Change kube-proxy's mode, node by node
    description:
      - Checks that kube-proxy and the nodes can run the new mode. Then starts it on the play's
        batch of hosts, purges what the old mode left, and verifies that Services still answer
        there. If they do not, it takes that batch back to the old mode and stops.
      - Give the play a C(serial).
    options:
      unproxy_mode:
        description:
          - One of C(iptables), C(ipvs) and C(nftables). The default is Kubespray's C(kube_proxy_mode).
          - During a switch, the old mode undoes it.
        type: str
      unproxy_proxy_config:
        description:
          - Settings to merge into the KubeProxyConfiguration, as a mapping. They are rolled out and
            back with the mode, and also where the mode stays as it is.
          - A key that kube-proxy does not know is refused.
        type: raw
  check:
    short_description: Only the checks
    description: Fails with all that stands in the way, and changes nothing. It takes the same variables.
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
      unproxy_probe:
        description:
          - What each node must reach over TCP before and after its change, as C(address:port).
          - C(kubernetes) stands for the address of that Service.
        type: list
        elements: str
        default: [kubernetes]
      unproxy_probe_node_port:
        description: A node port that must also answer on each node, from there and from another node.
        type: int
        default: 0
      unproxy_probe_from:
        description:
          - The host that tries the node port in another node's place, best one outside the cluster.
          - Between nodes, Cilium and Calico's eBPF translate a node port on the client, so the
            probe misses the node.
        type: str
        default: ""
      unproxy_probe_attempts:
        description: How often a target is tried at most.
        type: int
        default: 5
      unproxy_rollout_timeout:
        description: Seconds to wait for kube-proxy's pods to end or to become Ready.
        type: int
        default: 300
      unproxy_kubespray:
        description:
          - Whether Kubespray manages this cluster, so that its inventory must agree with the change.
          - By default its variables, its files on the nodes or its kubeadm settings tell.
        type: bool
      unproxy_probe_services:
        description:
          - How many of the cluster's Services of each kind are probed, or C(all), or a list of
            C(namespace/name). With 0 only C(unproxy_probe) is.
        type: raw
        default: 2
      unproxy_probe_skip_services:
        description: Services that are never probed, as C(namespace/name) or by port.
        type: list
        elements: raw
        default: [3306]
      unproxy_listen:
        description: >-
          For how many seconds at least a node counts its real connections before its change. With 0,
          only the probes judge it. Only the playbook rehearse takes more than 120.
        type: int
        default: 10
      unproxy_keep_connections:
        description: Keep open connections to Services through a removal or a switch.
        type: bool
        default: true
      unproxy_serial:
        description:
          - The sizes of the workers' batches, as in a play's C(serial). A role goes by its play's
            C(serial), and refuses a batch that is larger than this.
          - By default one worker goes first, and then a quarter at a time. Control-plane hosts go
            last, one at a time. A restore takes all hosts at once, unless this is set.
        type: list
        elements: raw
        default: []
      unproxy_before_batch:
        description:
          - Task files to run for each host ahead of its batch. A failure stops the run, with the
            batch untouched.
          - A relative path is looked for in the current folder, the playbook's and the inventory's.
        type: list
        elements: path
        default: []
      unproxy_after_batch:
        description:
          - Task files to run for each host once its batch is verified. A failure rolls the batch
            back, and stops the run.
        type: list
        elements: path
        default: []
      unproxy_always_after_batch:
        description:
          - Task files to run for each host whose C(unproxy_before_batch) ran, however its batch ended.
          - They get the host's state in C(unproxy_batch_outcome). A failure stops the run, and rolls
            nothing back.
        type: list
        elements: path
        default: []
      unproxy_take_over:
        description:
          - Take the Lease from another run, such as a cancelled job on another controller.
          - If that run is still alive, it stops at its next step.
        type: bool
        default: false
      unproxy_pause:
        description:
          - Seconds to wait after each batch, or C(confirm) to ask. The batch is then verified again.
        type: raw
        default: 0
      unproxy_drain:
        description:
          - Cordon each node and evict its pods ahead of its batch, and uncordon it afterwards.
          - A restore never drains.
        type: bool
        default: false
      unproxy_drain_timeout:
        description: Seconds that a drain may take, such as for a disruption budget.
        type: int
        default: 360
      unproxy_move_felix:
        description:
          - In a switch to or from nftables mode, move Calico's Felix to the same backend.
          - With C(nftablesMode) set to C(Auto), Felix moves by itself whatever this says.
        type: bool
        default: true
      unproxy_apply_tasks:
        description:
          - Task files that stop kube-proxy, or restart it in the mode C(unproxy_target_mode).
          - They are for a kube-proxy that neither a DaemonSet nor a plain systemd unit runs.
        type: list
        elements: path
        default: []
      unproxy_revert_tasks:
        description: Task files that start it as it was, in a rollback or a restore.
        type: list
        elements: path
        default: []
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
      unproxy_report:
        description:
          - A JSON file on the controller for the outcome of a rollout or an audit, a failed one too.
        type: path
        default: ""
