---
prerun: false
dependency:
  name: galaxy
  enabled: false
ansible:
  env:
    ANSIBLE_COLLECTIONS_PATH: ${ANSIBLE_COLLECTIONS_PATH:-$MOLECULE_PROJECT_DIRECTORY}
    ANSIBLE_CONNECTION_PLUGINS: ${MOLECULE_PROJECT_DIRECTORY}/tests/lab/connection_plugins
    UNPROXY_LAB: ${UNPROXY_LAB:-molecule-unit}
  playbooks:
    destroy: ../reset/destroy.yml
  executor:
    args:
      ansible_playbook:
        - --inventory=${MOLECULE_SCENARIO_DIRECTORY}/inventory
scenario:
  test_sequence: [create, converge, idempotence, verify, destroy]
