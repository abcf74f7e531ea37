---
# The caller may set _unproxy_kubelet.
- name: Purge the node
  become: true
  block:
    - name: Purge IPVS
      unproxy.kube.ipvs_purge:
        exclude_cidrs: "{{ unproxy_exclude_cidrs }}"
        shared_cidrs: "{{ unproxy_shared_cidrs }}"
        service_cidrs: "{{ unproxy_service_cidrs }}"
        wait_timeout: "{{ unproxy_wait_timeout }}"
      register: _unproxy_ipvs

    - name: Purge netfilter
      unproxy.kube.netfilter_purge:
        exclude_cidrs: "{{ unproxy_exclude_cidrs }}"
        shared_cidrs: "{{ unproxy_shared_cidrs }}"
        service_cidrs: "{{ unproxy_service_cidrs }}"
        wait_timeout: "{{ unproxy_wait_timeout }}"
        kubelet: "{{ _unproxy_kubelet | default(omit) }}"
        conntrack: "{{ unproxy_conntrack }}"
        saved_rules: "{{ unproxy_saved_rules }}"
      register: _unproxy_netfilter
