---
- name: Look at the node
  unproxy.kube.kube_proxy_info:
    keep_mode: "{{ unproxy_audit_keep_mode }}"
    kubelet: "{{ unproxy_audit_kubelet }}"
    exclude_cidrs: "{{ unproxy_exclude_cidrs }}"
    shared_cidrs: "{{ unproxy_shared_cidrs }}"
    service_cidrs: "{{ unproxy_service_cidrs }}"
  become: true
  register: unproxy_audit_result

- name: Look at the cluster
  ansible.builtin.import_role:
    name: unproxy.kube.rollout
    tasks_from: api
  vars:
    _unproxy_stage: audit
    _unproxy_title: Look at the cluster, if its API server answers

- name: What kube-proxy has on each node # noqa: run-once[task]
  unproxy.kube.audit_report:
    report: "{{ unproxy_report }}"
  run_once: true
