# SPDX-License-Identifier: Apache-2.0
"""Documentation only: the action plugin of this name runs the binary."""

from __future__ import annotations

DOCUMENTATION = r"""
module: kube_proxy_remove
short_description: Take kube-proxy off some nodes or out of a cluster, or put it back
version_added: 0.1.0
description:
  - Checks that a replacement serves the nodes, saves the six objects that kubeadm made for
    kube-proxy, sets C(proxy.disabled) in C(kubeadm-config), and deletes them.
  - With O(nodes) it only keeps kube-proxy's pods off those nodes, and leaves alone any of them
    that is not Ready.
  - What kube-proxy wrote on a node stays until M(unproxy.kube.ipvs_purge) and
    M(unproxy.kube.netfilter_purge) run there. The playbook C(unproxy.kube.remove) does all of it.
author:
  - The unproxy.kube contributors (!UNKNOWN)
extends_documentation_fragment:
  - unproxy.kube.cluster
options:
  state:
    description:
      - V(present) puts back what was removed, from any point of a rollout.
    type: str
    choices: [absent, present]
    default: absent
  finished:
    description:
      - Record that O(nodes) are purged and that their Services answer.
      - Once every Node that ran kube-proxy is finished, the objects are deleted.
    type: bool
    default: false
  image:
    description:
      - With O(state=present), the image instead of the saved one.
      - By default the saved image gets the cluster's release as its tag, if the cluster has had a
        minor upgrade since.
    type: str
  mode:
    description:
      - With O(state=present), the mode instead of the saved one.
      - While the DaemonSet still exists it keeps its mode, and there is a warning.
    type: str
    choices: [iptables, ipvs, nftables]
    version_added: 0.3.0
  skip_checks:
    description:
      - V(replacement) requires Cilium, Calico, kube-router or Antrea to be set to replace
        kube-proxy, to be Ready on the nodes, and to reach the API server without a Service.
      - V(owner) requires kube-proxy to be kubeadm's.
      - V(dependents) keeps the ConfigMap or the ServiceAccount if another workload uses it.
      - V(version) requires a restored image to fit the cluster's version.
      - V(service_addresses) requires, beside Cilium 1.19.0 to 1.19.4, that no load balancer IP is
        the address of a Node or of the API server.
      - V(foreign_ipvs) requires that a kube-proxy which is restored in nftables mode can be kept
        from flushing kube-router's IPVS services.
      - V(hairpin) requires kube-router to let a pod reach itself through its own Service.
      - V(conntrack_limit) requires that kube-proxy's config does not raise the size of the
        conntrack table, which the nodes would lose at their next boot.
    type: list
    elements: str
    choices:
      - replacement
      - owner
      - dependents
      - version
      - foreign_ipvs
      - hairpin
      - service_addresses
      - conntrack_limit
    default: []
  backup:
    description:
      - Save the objects first, in the ConfigMap C(kube-system/kube-proxy-backup).
    type: bool
    default: true
seealso:
  - module: unproxy.kube.kube_proxy_switch
"""

EXAMPLES = r"""
- name: Take kube-proxy off one node
  unproxy.kube.kube_proxy_remove:
    nodes: [node2]
  become: true

- name: Take it out of the cluster
  unproxy.kube.kube_proxy_remove:
  become: true

- name: Put it back
  unproxy.kube.kube_proxy_remove:
    state: present
  become: true
"""

RETURN = r"""
removed:
  description: How many objects of each kind were deleted.
  returned: always
  type: dict
  sample: {daemonsets: 1, configmaps: 1}
kept:
  description: The objects that stay because another workload uses them, or another tool owns them.
  returned: always
  type: list
  elements: dict
  contains:
    object:
      description: What stays.
      type: str
    reason:
      description: Who uses it.
      type: str
mode:
  description: The mode that kube-proxy has, or had according to the backup. Null if neither exists.
  returned: when the cluster could be read
  type: str
pending_nodes:
  description:
    - The Nodes that ran kube-proxy and are not finished.
    - With O(state=present), those that it is still kept off.
  returned: when the cluster could be read
  type: list
  elements: str
refusals:
  description: Every check that failed. If there is one, nothing was changed.
  returned: when the cluster could be read
  type: list
  elements: dict
  contains:
    check:
      description: The name of the check.
      type: str
    problem:
      description: What is wrong.
      type: str
    remedy:
      description: What to do about it.
      type: str
shared_cidrs:
  description: The C(ipvs.excludeCIDRs) of kube-proxy, to pass on to the node modules.
  returned: when the cluster could be read
  type: list
  elements: str
down_nodes:
  description: The Nodes concerned that are not Ready.
  returned: when the cluster could be read
  type: list
  elements: str
awaited_nodes:
  description: The Nodes on which this task waits until kube-proxy is Ready.
  returned: when the cluster could be read
  type: list
  elements: str
api_service:
  description: The address and port of the C(kubernetes) Service, to probe.
  returned: when the cluster could be read
  type: str
  sample: "10.233.0.1:443"
node_addresses:
  description: The internal address of each of O(nodes).
  returned: when the cluster could be read
  type: dict
"""
