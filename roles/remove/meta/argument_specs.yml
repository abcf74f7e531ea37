---
# Some types are raw, since Ansible would refuse a blank value. The modules check them.
argument_specs:
  main:
    short_description: Take kube-proxy out of a live cluster, node by node
    description:
      - Checks that the cluster can do without kube-proxy. Then takes it off the play's batch of
        hosts, purges them, and verifies that Services still answer there. If they do not, it puts
        kube-proxy back on that batch and stops. The objects go after the last Node.
      - Give the play a C(serial). The settings of the roles C(unproxy.kube.rollout) and
        C(unproxy.kube.common) apply too.
    options: &options
      unproxy_backup:
        description: Save the objects first. Without that, nothing can be restored once they are deleted.
        type: raw
        default: true
  check:
    short_description: Only the checks
    description: Fails with all that stands in the way, and changes nothing.
    options: *options
