---
- name: Change the batch
  ansible.builtin.import_role:
    name: unproxy.kube.rollout
    tasks_from: batch
