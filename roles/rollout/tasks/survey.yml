---
# Once more: for a host whose Node has another name, with another cluster's API host left out, or
# for the second part of a switch.
- name: Call the API server
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: survey
    _unproxy_title: Look at the cluster again

- name: Go on
  ansible.builtin.import_tasks: next.yml
