# SPDX-License-Identifier: Apache-2.0
"""Documentation only: the action plugin of this name runs the binary."""

from __future__ import annotations

DOCUMENTATION = r"""
module: kube_proxy_switch
short_description: Run kube-proxy in another mode, on some nodes or on all
version_added: 0.1.0
description:
  - Ends kube-proxy on the nodes, and starts it there in the new mode from a temporary DaemonSet and
    ConfigMap. The other nodes keep the old mode, even if their pod restarts. A node that is not
    Ready is left alone.
  - After the last Node the cluster has kubeadm's own objects again, with the new mode. That
    restarts kube-proxy on every node, in batches.
  - Settings of the old mode's section of the config are copied to the new mode's.
  - It does not look at the nodes. kube-proxy may delete other programs' IPVS services when it
    starts in nftables or IPVS mode; the playbook C(unproxy.kube.switch_mode) checks for those,
    keeps the old mode serving until the new one has synced, and purges what the old mode left.
author:
  - The unproxy.kube contributors (!UNKNOWN)
extends_documentation_fragment:
  - unproxy.kube.cluster
options:
  mode:
    description:
      - The mode to run. During a switch, the old mode takes O(nodes) back.
    type: str
    choices: [iptables, ipvs, nftables]
    required: true
  proxy_config:
    description:
      - Settings to merge into the KubeProxyConfiguration, as a mapping or as its JSON. Mappings are
        merged key by key, a list replaces the old one, and V(null) gives a setting its default.
      - They are rolled out and back together with the mode, and the checks judge the merged result.
        A key that kube-proxy does not know is refused.
      - To change only settings, give the present mode. The same mode without this option then
        takes O(nodes) back.
    type: raw
    version_added: 0.3.0
  finished:
    description:
      - Count O(nodes) as done. The switch ends once all Nodes are.
      - V(false) keeps a rollback possible for the last batch too, until a later call.
    type: bool
    default: true
  skip_checks:
    description:
      - V(replacement) requires, for IPVS mode, that Calico does not use eBPF.
      - V(owner) requires kube-proxy to be kubeadm's.
      - V(version) requires kube-proxy's release and the Nodes' kernels to have the mode.
      - V(strict_arp) requires C(ipvs.strictARP) where a load balancer announces on layer 2.
      - V(node_local_dns) requires that node-local-dns does not hold the DNS Service's address.
      - V(service_addresses) requires, for IPVS mode, that no Service has the address of a Node, of
        the API server, or of a load balancer that connects from it. For nftables mode it
        requires that the Service range includes no Node, no API server and no pod.
      - V(gap) refuses a switch to or from nftables mode, also one that takes nodes back. kube-proxy
        then deletes the old rules before it has written its own, and connections fail meanwhile.
      - V(mode_settings) requires the two modes' sections of the config to agree.
    type: list
    elements: str
    choices:
      - replacement
      - owner
      - version
      - strict_arp
      - node_local_dns
      - gap
      - mode_settings
      - service_addresses
    default: []
seealso:
  - module: unproxy.kube.kube_proxy_remove
"""

EXAMPLES = r"""
- name: Try nftables mode on one drained node
  unproxy.kube.kube_proxy_switch:
    mode: nftables
    nodes: [node2]
    skip_checks: [gap]
  become: true
  register: trial

- name: Take that node back
  unproxy.kube.kube_proxy_switch:
    mode: "{{ trial.previous_mode }}"
    nodes: [node2]
    skip_checks: [gap]
  become: true

- name: Switch a cluster that serves nothing yet, and keep node ports on all addresses
  unproxy.kube.kube_proxy_switch:
    mode: nftables
    proxy_config:
      nodePortAddresses: [0.0.0.0/0]
    skip_checks: [gap]
  become: true
"""

RETURN = r"""
kept:
  description: Always empty, since a switch removes nothing.
  returned: always
  type: list
  elements: dict
mode:
  description: The mode that was asked for.
  returned: always
  type: str
previous_mode:
  description: The mode in kube-proxy's own ConfigMap before this task.
  returned: when the cluster could be read
  type: str
pending_nodes:
  description: The Nodes that are not finished.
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
