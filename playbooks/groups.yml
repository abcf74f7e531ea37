---
# For a playbook of the operator's, ahead of a play that uses the roles.
- name: Complete the inventory
  ansible.builtin.import_playbook: inventory.yml
  tags: [always]
