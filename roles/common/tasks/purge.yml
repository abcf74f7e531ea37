---
# The caller may set _unproxy_kubelet.
- name: Read the settings
  unproxy.kube.role_settings:
  register: _unproxy_settings
  any_errors_fatal: true

- name: Purge the node
  become: true
  block:
    - name: Purge IPVS
      unproxy.kube.ipvs_purge:
        exclude_cidrs: "{{ _unproxy_settings.exclude_cidrs }}"
        shared_cidrs: "{{ _unproxy_settings.shared_cidrs }}"
        service_cidrs: "{{ _unproxy_settings.service_cidrs }}"
        wait_timeout: "{{ _unproxy_settings.wait_timeout }}"
        kubelet: "{{ _unproxy_kubelet | default(omit) }}"
      register: _unproxy_ipvs

    - name: Purge netfilter
      unproxy.kube.netfilter_purge:
        exclude_cidrs: "{{ _unproxy_settings.exclude_cidrs }}"
        shared_cidrs: "{{ _unproxy_settings.shared_cidrs }}"
        service_cidrs: "{{ _unproxy_settings.service_cidrs }}"
        wait_timeout: "{{ _unproxy_settings.wait_timeout }}"
        kubelet: "{{ _unproxy_kubelet | default(omit) }}"
        conntrack: "{{ _unproxy_settings.conntrack }}"
        saved_rules: "{{ _unproxy_settings.saved_rules }}"
      register: _unproxy_netfilter
