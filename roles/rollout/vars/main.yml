---
# The host that this one acts for. In the hand-over at the end of a switch that is a host of
# _unproxy_round, which may be outside the play, or nobody.
_unproxy_host: >-
  {{ _unproxy_round[ansible_play_batch.index(inventory_hostname)] | default('')
     if _unproxy_round is defined else inventory_hostname }}
# All the hosts that the play's batch acts for.
_unproxy_hosts: "{{ _unproxy_round | default(ansible_play_batch) }}"
# What src/rollout/kubespray reads. Of a mapping or list it gets one item, since others may be secret.
_unproxy_kubespray:
  calico_bpf_enabled: "{{ calico_bpf_enabled | default('') }}"
  calico_nftable_mode: "{{ calico_nftable_mode | default('') }}"
  cilium_deploy_additionally: "{{ cilium_deploy_additionally | default('') }}"
  cilium_kube_proxy_replacement: "{{ cilium_kube_proxy_replacement | default('') }}"
  kube_apiserver_node_port_range: "{{ kube_apiserver_node_port_range | default('') }}"
  kube_config_dir: "{{ kube_config_dir | default('') }}"
  kube_feature_gates: "{{ kube_feature_gates | default('') }}"
  kube_network_plugin: "{{ kube_network_plugin | default('') }}"
  kube_proxy_conntrack_max_per_core: "{{ kube_proxy_conntrack_max_per_core | default('') }}"
  kube_proxy_conntrack_min: "{{ kube_proxy_conntrack_min | default('') }}"
  kube_proxy_deployed: "{{ kube_proxy_deployed | default('') }}"
  kube_proxy_exclude_cidrs: "{{ kube_proxy_exclude_cidrs | default('') }}"
  kube_proxy_feature_gates: "{{ kube_proxy_feature_gates | default('') }}"
  kube_proxy_masquerade_all: "{{ kube_proxy_masquerade_all | default('') }}"
  kube_proxy_masquerade_bit: "{{ kube_proxy_masquerade_bit | default('') }}"
  kube_proxy_mode: "{{ kube_proxy_mode | default('') }}"
  kube_proxy_nodeport_addresses: "{{ kube_proxy_nodeport_addresses | default('') }}"
  kube_proxy_remove: "{{ kube_proxy_remove | default('') }}"
  kube_proxy_scheduler: "{{ kube_proxy_scheduler | default('') }}"
  kube_proxy_strict_arp: "{{ kube_proxy_strict_arp | default('') }}"
  kube_router_run_service_proxy: "{{ kube_router_run_service_proxy | default('') }}"
  kube_service_addresses: "{{ kube_service_addresses | default('') }}"
  kubeadm_init_phases_skip: "{{ kubeadm_init_phases_skip | default('') }}"
  kubeadm_init_phases_skip_default: "{{ kubeadm_init_phases_skip_default | default('') }}"
  kubespray_version: "{{ kubespray_version | default('') }}"
  calico_node_extra_envs.FELIX_BPFENABLED: "{{ calico_node_extra_envs.FELIX_BPFENABLED | default('') }}"
  calico_node_extra_envs.FELIX_NFTABLESMODE: "{{ calico_node_extra_envs.FELIX_NFTABLESMODE | default('') }}"
  cilium_config_extra_vars.kube-proxy-replacement: >-
    {{ cilium_config_extra_vars['kube-proxy-replacement'] | default('') }}
  cilium_extra_values.kubeProxyReplacement: "{{ cilium_extra_values.kubeProxyReplacement | default('') }}"
  kube_router_extra_args.--run-service-proxy: >-
    {{ kube_router_extra_args | default([], true) | select('match', '--run-service-proxy(=|$)')
       | map('regex_replace', '^[^=]*$', '=true') | map('regex_replace', '^[^=]*=', '')
       | list | last | default('') }}
