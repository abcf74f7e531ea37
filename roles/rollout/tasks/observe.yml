---
- name: Verify
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: verify
    _unproxy_title: Verify the batch, or roll it back

- name: Watch the verified batch
  ansible.builtin.include_tasks: watch.yml
  when: lookup('unproxy.kube.rollout_state', 'goes_on')
