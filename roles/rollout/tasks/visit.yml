---
# One step on the node, and then on the first other host that answers, to try its node ports.
- name: "{{ _unproxy_title }}"
  unproxy.kube.rollout_node:
    visit: "{{ _unproxy_visit }}"
    host: "{{ _unproxy_host }}"
  delegate_to: "{{ _unproxy_host or inventory_hostname }}"
  become: true

- name: Probe the node ports from another host
  unproxy.kube.rollout_node:
    visit: peer_{{ _unproxy_visit }}
    host: "{{ _unproxy_host }}"
    attempt: "{{ _unproxy_attempt }}"
  loop: "{{ query('unproxy.kube.rollout_state', 'peers', _unproxy_host) }}"
  loop_control:
    loop_var: _unproxy_peer
    index_var: _unproxy_attempt
  delegate_to: "{{ _unproxy_peer }}"
  become: true
