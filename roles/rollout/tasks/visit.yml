---
# One step on the node, and then on the host that tries its node ports.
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
  delegate_to: "{{ lookup('unproxy.kube.rollout_state', 'peer', _unproxy_host) or inventory_hostname }}"
  become: true
