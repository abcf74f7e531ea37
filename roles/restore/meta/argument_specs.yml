---
argument_specs:
  main:
    short_description: Put kube-proxy back
    description:
      - Undoes the role C(unproxy.kube.remove), from any point of its rollout. If the play has only
        some hosts of C(k8s_cluster), kube-proxy returns to those only.
      - The settings of the role C(unproxy.kube.rollout) apply too.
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
