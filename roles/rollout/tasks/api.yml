---
# The one call of the API server: _unproxy_stage, on the first control-plane host that answers.
- name: "{{ _unproxy_title }}" # noqa: run-once[task]
  unproxy.kube.rollout_cluster:
    stage: "{{ _unproxy_stage }}"
    job: "{{ _unproxy_job | default('') }}"
    goes_on: "{{ _unproxy_goes_on | default('') }}"
    hosts: "{{ _unproxy_round | default(ansible_play_batch) }}"
    actors: "{{ _unproxy_actors | default(0) }}"
    attempt: "{{ _unproxy_attempt }}"
    kubeconfig: "{{ unproxy_kubeconfig }}"
    context: "{{ unproxy_context }}"
  loop: "{{ query('unproxy.kube.rollout_state', 'api_hosts', unproxy_api_host) }}"
  loop_control:
    loop_var: _unproxy_api
    index_var: _unproxy_attempt
  delegate_to: "{{ _unproxy_api }}"
  run_once: true
  become: true
