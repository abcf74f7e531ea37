---
argument_specs:
  main:
    short_description: Put kube-proxy back
    description:
      - Undoes the role C(unproxy.kube.remove), from any point of its rollout. If the play has only
        some hosts of C(k8s_cluster), kube-proxy returns to those only.
    options:
      unproxy_image:
        description:
          - kube-proxy's image instead of the saved one.
          - By default, if the cluster was upgraded since, the saved image gets the API server's release.
        type: raw
        default: ""
      unproxy_mode:
        description:
          - One of C(iptables), C(ipvs) and C(nftables), instead of the saved mode.
          - It applies only where kube-proxy's DaemonSet is gone. Otherwise use C(switch_mode) afterwards.
        type: str
      unproxy_proxy_config:
        description:
          - Settings to merge into the saved KubeProxyConfiguration, as a mapping.
          - They too apply only where the DaemonSet is gone.
        type: raw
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
      unproxy_wait_timeout:
        description: Seconds that a node waits for kube-proxy to exit or to sync, or for a busy ruleset.
        type: int
        default: 30
      unproxy_report:
        description:
          - A JSON file on the controller for the outcome of a rollout or an audit, a failed one too.
        type: path
        default: ""
