---
# Only where the nodes start kube-proxy. Each host has one of these three.
- name: Run the operator's tasks
  ansible.builtin.import_tasks: own_tasks.yml
  vars:
    _unproxy_which: apply_tasks

- name: Run the operator's tasks for the way back
  ansible.builtin.import_tasks: own_tasks.yml
  vars:
    _unproxy_which: revert_tasks

- name: Run on the nodes
  ansible.builtin.import_tasks: node.yml
  vars:
    _unproxy_stage: act
    _unproxy_task: act
    _unproxy_title: Stop or start kube-proxy's unit

- name: Call the API server
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: act
    _unproxy_title: Note how that went

- name: Go on
  ansible.builtin.import_tasks: next.yml
