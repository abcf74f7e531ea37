---
- name: Prepare the batch
  ansible.builtin.include_tasks: prepare.yml
  when: lookup('unproxy.kube.rollout_state', 'prepares')

- name: Change the batch
  ansible.builtin.import_tasks: change.yml

- name: Pause, and run the operator's tasks
  ansible.builtin.include_tasks: observe.yml
  when: lookup('unproxy.kube.rollout_state', 'verifies_twice')

- name: Conclude
  ansible.builtin.import_tasks: conclude.yml
