---
# For both unproxy_apply_tasks and unproxy_revert_tasks, in a switch of mode on RKE2.
# It was written from the manual of RKE2, and has not been run. It needs Python on the node.
- name: Give kube-proxy the mode
  become: true
  vars:
    rke2_unit: "{{ 'rke2-server' if inventory_hostname in groups['kube_control_plane'] else 'rke2-agent' }}"
  block:
    # On the command line, --kube-proxy-arg replaces all that the config files give.
    - name: Require that the unit has no --kube-proxy-arg
      ansible.builtin.command: systemctl show --property=ExecStart {{ rke2_unit }} # noqa: command-instead-of-module
      register: rke2_command
      changed_when: false
      failed_when: "'kube-proxy-arg' in rke2_command.stdout"

    - name: Make the folder for further config files
      ansible.builtin.file:
        path: /etc/rancher/rke2/config.yaml.d
        state: directory
        mode: "0755"

    # The plus sign adds to the list in config.yaml.
    - name: Set the mode
      ansible.builtin.copy:
        dest: /etc/rancher/rke2/config.yaml.d/zz-proxy-mode.yaml
        content: |
          kube-proxy-arg+:
            - proxy-mode={{ unproxy_target_mode }}
        mode: "0644"

    - name: Restart RKE2, which writes the static pod of kube-proxy anew
      ansible.builtin.systemd_service:
        name: "{{ rke2_unit }}"
        state: restarted
