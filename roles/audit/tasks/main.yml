---
- name: Look at the cluster
  ansible.builtin.import_role:
    name: unproxy.kube.rollout
    tasks_from: api
  vars:
    _unproxy_stage: audit
    _unproxy_title: Look at the cluster, if its API server answers

- name: Look at the node
  vars:
    _unproxy_node: "{{ unproxy_node_name | default(kube_override_hostname | default(inventory_hostname, true)) }}"
    _unproxy_known: "{{ lookup('unproxy.kube.rollout_state', 'info_options', _unproxy_node) }}"
  unproxy.kube.kube_proxy_info:
    keep_mode: "{{ unproxy_audit_keep_mode }}"
    kubelet: "{{ unproxy_audit_kubelet }}"
    exclude_cidrs: "{{ unproxy_exclude_cidrs }}"
    shared_cidrs: "{{ unproxy_shared_cidrs }}"
    service_cidrs: "{{ unproxy_service_cidrs }}"
    saved_rules: "{{ unproxy_saved_rules }}"
    node_addresses: "{{ _unproxy_known.node_addresses | default(omit) }}"
    kubelet_version: "{{ _unproxy_known.kubelet_version | default(omit) }}"
    pod_cidrs: "{{ _unproxy_known.pod_cidrs | default(omit, true) }}"
  become: true
  register: unproxy_audit_result

- name: What kube-proxy has on each node # noqa: run-once[task]
  unproxy.kube.audit_report:
    report: "{{ unproxy_report }}"
  run_once: true
