---
all:
  vars:
    ansible_connection: lab_host
    project: "{{ playbook_dir }}/../.."
    python: [env, "PYTHONPATH={{ project }}/tests", "{{ ansible_playbook_python }}"]
    lab: "{{ lookup('env', 'UNPROXY_LAB') }}"
    show_firewall: "{{ project | quote }}/tests/lab/show-firewall | sed -E '/^table ip6? stand-in/,/^}/d'"
    kubectl: >-
      {{ lookup('env', 'UNPROXY_TOOLS')
         or (lookup('env', 'XDG_CACHE_HOME') or lookup('env', 'HOME') ~ '/.cache') ~ '/unproxy-dev'
      }}/kubernetes-1.34.3/bin/kubectl --kubeconfig=/etc/kubernetes/admin.conf --cache-dir=/run/kubectl
    try_service: timeout 20 bash -c 'exec 3<>/dev/tcp/10.96.0.80/80 && echo hello >&3 && head -n 1 <&3'
kube_control_plane:
  hosts:
    node1:
kube_node:
  hosts:
    node2:
    node3:
