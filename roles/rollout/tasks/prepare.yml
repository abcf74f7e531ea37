---
# A node that is down must not hold the others up, nor be chosen to talk to the API server.
- name: Reach the nodes
  unproxy.kube.reach:
  become: false
  check_mode: false
  changed_when: false
  ignore_unreachable: true
  register: _unproxy_contact

- name: Reach the control-plane hosts outside this batch # noqa: run-once[task]
  unproxy.kube.reach:
  loop: "{{ [] if unproxy_api_host else _unproxy_control_plane | reject('in', ansible_play_batch) | list }}"
  delegate_to: "{{ item }}"
  run_once: true
  become: false
  check_mode: false
  changed_when: false
  ignore_errors: true # Or run_once would make an unreachable host fatal.
  ignore_unreachable: true
  register: _unproxy_others

- name: Note each node's name
  ansible.builtin.set_fact:
    _unproxy_node: "{{ unproxy_node_name | trim | lower }}"
    _unproxy_problem: ""

- name: Note which nodes answer # noqa: run-once[task]
  run_once: true
  vars:
    _unproxy_silent: >-
      {{ ansible_play_batch
         | zip(ansible_play_batch | map('extract', hostvars, '_unproxy_contact'))
         | selectattr('1.unreachable', 'defined') | map('first') | list }}
    _unproxy_silent_others: >-
      {{ _unproxy_others.results | default([])
         | selectattr('unreachable', 'defined') | map(attribute='item') | list }}
  ansible.builtin.set_fact:
    _unproxy_unreachable: "{{ _unproxy_silent + _unproxy_silent_others }}"
    _unproxy_reachable: "{{ ansible_play_batch | reject('in', _unproxy_silent) | list }}"
    _unproxy_reachable_nodes: >-
      {{ ansible_play_batch | reject('in', _unproxy_silent)
         | map('extract', hostvars, '_unproxy_node') | list }}
    _unproxy_delegate: >-
      {{ unproxy_api_host
         or _unproxy_control_plane | reject('in', _unproxy_silent + _unproxy_silent_others)
            | first | default('') }}

- name: Check the settings # noqa: run-once[task]
  run_once: true
  any_errors_fatal: true
  vars:
    _unproxy_checks:
      [replacement, owner, dependents, version, inventory, accept_rules, foreign_ipvs, kernel, probe]
    _unproxy_unknown: "{{ _unproxy_skipped | difference(_unproxy_checks) }}"
  when: _unproxy_unknown | length > 0 or not _unproxy_delegate
  ansible.builtin.fail:
    msg: >-
      {{ 'unproxy_skip_checks has ' ~ _unproxy_unknown | join(', ') ~ '; the checks are '
         ~ _unproxy_checks | join(', ') if _unproxy_unknown
         else 'No host of kube_control_plane can be reached; set unproxy_api_host to one with a kubeconfig' }}.
      Nothing was changed.
