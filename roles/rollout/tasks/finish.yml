---
- name: Call the API server
  ansible.builtin.import_tasks: api.yml
  vars:
    _unproxy_stage: finish
    _unproxy_title: Finish, if every Node is done
    _unproxy_actors: "{{ ansible_play_batch | length }}"

# A play cannot have two sets of batches, so its first hosts act for those of each round.
- name: Move the nodes back to kubeadm's DaemonSet
  ansible.builtin.include_tasks: hand_over.yml
  loop: "{{ query('unproxy.kube.rollout_state', 'rounds') }}"
  loop_control:
    loop_var: _unproxy_round

- name: Report
  ansible.builtin.import_tasks: report.yml
  when: lookup('unproxy.kube.rollout_state', 'is_due', 'report')

- name: Go on
  ansible.builtin.import_tasks: next.yml
