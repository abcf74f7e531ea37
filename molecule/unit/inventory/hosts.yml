---
all:
  vars:
    project: "{{ playbook_dir }}/../.."
    lab: "{{ lookup('env', 'UNPROXY_LAB') }}"
    lab_folder: "{{ lookup('env', 'TMPDIR') or '/tmp' }}/unproxy-{{ lab }}"
    unproxy_api_host: control
    unproxy_listen: 1
    # The guest is emulated.
    unproxy_wait_timeout: 600
  hosts:
    control:
      ansible_connection: lab_host
kube_node:
  hosts:
    node1:
      ansible_connection: ssh
      ansible_ssh_args: -F {{ lab_folder }}/node1.ssh_config
      ansible_control_path: "{{ lab_folder }}/node1.ssh"
      ansible_remote_tmp: /run/ansible
      ansible_ssh_use_tty: false
