---
argument_specs:
  main:
    short_description: Probe the Services of every node, and change nothing
    description:
      - Probes from each host, from one of its pods and from another host. It works with kube-proxy
        or without it.
      - It fails for a node that does not serve what the others do, for one that a rollout left
        unverified, and for a cluster where DNS or C(kubernetes) answers nowhere.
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
      unproxy_report:
        description:
          - A JSON file on the controller for the outcome of a rollout or an audit, a failed one too.
        type: path
        default: ""
