---
# Kubespray's variables are read here and never defined: a default of ours would override theirs.
unproxy_exclude_cidrs: []
unproxy_shared_cidrs: >-
  {{ [kube_proxy_exclude_cidrs | default([]), kube_vip_address | default('')]
     | flatten | select | list }}
# Where kube-router serves the Services, their range is no longer kube-proxy's.
unproxy_service_cidrs: >-
  {{ [] if kube_router_run_service_proxy | default(false) | bool
     else [kube_service_addresses | default(''), kube_service_addresses_ipv6 | default('')]
          | select | list }}
unproxy_conntrack: udp
unproxy_wait_timeout: 30
unproxy_report: ""
