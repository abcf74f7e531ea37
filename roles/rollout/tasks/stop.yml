---
- name: Conclude
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: conclude
    _unproxy_title: Try once more to record the batch, or to roll it back
  when: lookup('unproxy.kube.rollout_state', 'lost')

- name: Stop
  when: lookup('unproxy.kube.rollout_state', 'is_to_report')
  block:
    - name: Run on the nodes
      ansible.builtin.import_tasks: visit.yml
      vars:
        _unproxy_visit: after
        _unproxy_title: Probe the Services after the rollback

    - name: Stop
      ansible.builtin.import_tasks: api.yml
      vars:
        _unproxy_stage: stop
        _unproxy_title: Verify any rollback, and end the run

    - name: Report
      ansible.builtin.import_tasks: report.yml
