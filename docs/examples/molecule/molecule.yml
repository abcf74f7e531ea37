---
# Removes kube-proxy from a test cluster that exists already, and puts it back.
# TEST_INVENTORY is the absolute path of that cluster's inventory.
prerun: false
ansible:
  executor:
    args:
      ansible_playbook:
        - --inventory=${TEST_INVENTORY}
scenario:
  test_sequence:
    - syntax
    - converge
    - idempotence # With a client connected to a Service, the second run may still have something to remove.
    - verify
    - cleanup
