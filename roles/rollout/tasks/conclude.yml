---
- name: Conclude
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: conclude
    _unproxy_title: Record the batch as finished, or roll it back

- name: Stop, if the batch failed
  ansible.builtin.include_tasks: stop.yml
  when: lookup('unproxy.kube.rollout_state', 'is_to_report')
