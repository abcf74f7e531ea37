---
# The caller sets _unproxy_job, and _unproxy_goes_on if the batches follow.
- name: Read the settings
  ansible.builtin.import_tasks: settings.yml

- name: Survey
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: survey
    _unproxy_title: Check the settings, and look at the cluster

- name: Run on the nodes
  ansible.builtin.import_tasks: visit.yml
  vars:
    _unproxy_visit: check
    _unproxy_title: Check the node

- name: Plan
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: plan
    _unproxy_title: Check the cluster, and plan the batches

- name: Report, if the run ends here
  ansible.builtin.include_tasks: report.yml
  when: lookup('unproxy.kube.rollout_state', 'is_to_report')
