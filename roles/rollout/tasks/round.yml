---
- name: Change the batch
  ansible.builtin.import_tasks: change.yml

- name: Conclude
  ansible.builtin.import_tasks: conclude.yml
