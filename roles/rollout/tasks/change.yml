---
- name: Run on the nodes
  ansible.builtin.import_tasks: visit.yml
  vars:
    _unproxy_visit: before
    _unproxy_title: Probe the Services before the change

- name: Begin
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: begin
    _unproxy_title: Change kube-proxy's pods on the batch

- name: Run on the nodes
  ansible.builtin.import_tasks: visit.yml
  vars:
    _unproxy_visit: after
    _unproxy_title: Purge the node, and probe the Services again
