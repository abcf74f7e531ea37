---
# Each stage is a file here, and the last reply names the next. The usual ones are imported ahead of
# this, which is quicker. Any other ends with this file again.
- name: Go on, if the last reply names another stage
  ansible.builtin.include_tasks: "{{ lookup('unproxy.kube.rollout_state', 'next') }}.yml"
  when: lookup('unproxy.kube.rollout_state', 'has_next')
