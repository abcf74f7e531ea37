---
# The call that ends _unproxy_stage, on the first control-plane host that answers. Like each task on
# a node it has its own time limits: Ansible's would end the run with no rollback.
- name: "{{ _unproxy_title }}" # noqa: run-once[task]
  unproxy.kube.rollout_cluster:
    stage: "{{ _unproxy_stage }}"
    operation: "{{ _unproxy_starts | default('') }}"
    batching: "{{ _unproxy_batching | default('unknown') }}"
    hosts: "{{ _unproxy_hosts }}"
    actors: "{{ _unproxy_actors | default(0) }}"
    attempt: "{{ ansible_loop.index0 }}"
    api_hosts: "{{ ansible_loop.length }}"
  loop: "{{ query('unproxy.kube.rollout_state', 'api_hosts', unproxy_api_host) }}"
  loop_control:
    loop_var: _unproxy_api
    extended: true
  when: >-
    (_unproxy_starts is defined or lookup('unproxy.kube.rollout_state', 'is_due', _unproxy_stage))
    if ansible_loop.first else lookup('unproxy.kube.rollout_state', 'is_unanswered', _unproxy_stage)
  delegate_to: "{{ _unproxy_api }}"
  run_once: true
  become: "{{ lookup('unproxy.kube.rollout_state', 'needs_root', _unproxy_api | default(''), unproxy_kubeconfig) }}"
  timeout: 0
