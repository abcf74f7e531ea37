---
- name: Read the settings
  unproxy.kube.role_settings:
  register: _unproxy_settings
  any_errors_fatal: true

- name: Ask the host which machine it is
  unproxy.kube.audit_node:
    kubespray: "{{ _unproxy_kubespray }}"
  become: true

- name: Look at the cluster, if its API server answers # noqa: run-once[task]
  unproxy.kube.audit_cluster:
    attempt: "{{ ansible_loop.index0 }}"
    api_hosts: "{{ ansible_loop.length }}"
  loop: "{{ query('unproxy.kube.rollout_state', 'api_hosts', unproxy_api_host) }}"
  loop_control:
    loop_var: _unproxy_api
    extended: true
  when: ansible_loop.first or lookup('unproxy.kube.rollout_state', 'is_unanswered', 'audit')
  delegate_to: "{{ _unproxy_api }}"
  run_once: true
  become: true

- name: Look at the node
  vars:
    _unproxy_known: "{{ lookup('unproxy.kube.rollout_state', 'info_options') }}"
  unproxy.kube.kube_proxy_info:
    keep_mode: "{{ _unproxy_settings.audit_keep_mode }}"
    kubelet: "{{ _unproxy_settings.audit_kubelet }}"
    exclude_cidrs: "{{ _unproxy_settings.exclude_cidrs }}"
    shared_cidrs: "{{ _unproxy_settings.shared_cidrs }}"
    service_cidrs: "{{ _unproxy_settings.service_cidrs }}"
    saved_rules: "{{ _unproxy_settings.saved_rules }}"
    node_addresses: "{{ _unproxy_known.node_addresses | default(omit) }}"
    kubelet_version: "{{ _unproxy_known.kubelet_version | default(omit) }}"
    pod_cidrs: "{{ _unproxy_known.pod_cidrs | default(omit, true) }}"
    felix_moves: "{{ _unproxy_known.felix_moves | default(omit) }}"
  become: true
  register: unproxy_audit_result

- name: What kube-proxy has on each node, and what a change needs # noqa: run-once[task]
  unproxy.kube.audit_report:
    report: "{{ _unproxy_settings.report }}"
  run_once: true
