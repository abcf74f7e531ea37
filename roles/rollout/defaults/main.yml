---
# Kubespray's variables are read here and never defined: a default of ours would override theirs.
unproxy_api_host: ""
unproxy_kubeconfig: "{{ kube_config_dir ~ '/admin.conf' if kube_config_dir is defined else '' }}"
unproxy_context: ""
unproxy_node_name: "{{ kube_override_hostname | default(inventory_hostname, true) }}"
unproxy_skip_checks: []
unproxy_probe: [kubernetes]
unproxy_probe_node_port: 0
unproxy_probe_from: ""
unproxy_probe_attempts: 5
unproxy_rollout_timeout: 300
unproxy_probe_services: 2
unproxy_probe_skip_services: [3306]
unproxy_rehearse: true
unproxy_listen: 10
unproxy_keep_connections: true
unproxy_serial: []
unproxy_before_batch: []
unproxy_after_batch: []
unproxy_pause: 0
unproxy_drain: false
unproxy_drain_timeout: 360
unproxy_restart_agents: false
