---
- name: Move the batch back
  ansible.builtin.import_tasks: batch.yml

- name: Call the API server
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: finish
    _unproxy_title: Delete the temporary objects
  when: lookup('unproxy.kube.rollout_state', 'is_last_round', _unproxy_round)
