---
- name: Wait while the nodes count their connections
  ansible.builtin.pause:
    seconds: "{{ lookup('unproxy.kube.rollout_state', 'pause').seconds }}"
  timeout: 0

- name: Run on the nodes
  ansible.builtin.import_tasks: node.yml
  vars:
    _unproxy_stage: listen
    _unproxy_task: listen
    _unproxy_title: Collect who relies on kube-proxy

- name: Call the API server
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: listen
    _unproxy_title: Name their Services

- name: Go on
  ansible.builtin.import_tasks: next.yml
