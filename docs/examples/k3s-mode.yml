---
# For both unproxy_apply_tasks and unproxy_revert_tasks, in a switch of mode on k3s.
# It was written from the manual of k3s, and has not been run. It needs Python on the node.
- name: Give kube-proxy the mode
  become: true
  vars:
    k3s_unit: "{{ 'k3s' if inventory_hostname in groups['kube_control_plane'] else 'k3s-agent' }}"
  block:
    # On the command line, --kube-proxy-arg replaces all that the config files give.
    - name: Require that the unit has no --kube-proxy-arg
      ansible.builtin.command: systemctl show --property=ExecStart {{ k3s_unit }} # noqa: command-instead-of-module
      register: k3s_command
      changed_when: false
      failed_when: "'kube-proxy-arg' in k3s_command.stdout"

    - name: Make the folder for further config files
      ansible.builtin.file:
        path: /etc/rancher/k3s/config.yaml.d
        state: directory
        mode: "0755"

    # The plus sign adds to the list in config.yaml.
    - name: Set the mode
      ansible.builtin.copy:
        dest: /etc/rancher/k3s/config.yaml.d/zz-proxy-mode.yaml
        content: |
          kube-proxy-arg+:
            - proxy-mode={{ unproxy_target_mode }}
        mode: "0644"

    - name: Restart k3s, which leaves the pods running
      ansible.builtin.systemd_service:
        name: "{{ k3s_unit }}"
        state: restarted
