---
# In check mode, ahead of the report of a run that is not refused.
- name: Show what would change on the node
  unproxy.kube.rollout_forecast:

- name: Report
  ansible.builtin.import_tasks: report.yml
