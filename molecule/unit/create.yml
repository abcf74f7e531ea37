---
- name: Make a guest whose systemd runs kube-proxy in IPVS mode
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Start the lab, in place of an earlier one
      ansible.builtin.command:
        argv: [env, "PYTHONPATH={{ project }}/tests", "{{ ansible_playbook_python }}", -m, lab.own_proxy, "{{ lab }}"]
      vars:
        ansible_connection: local
      changed_when: true
