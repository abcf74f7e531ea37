---
- name: Finish
  ansible.builtin.import_role:
    name: unproxy.kube.rollout
    tasks_from: finish
