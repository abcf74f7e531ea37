# SPDX-License-Identifier: Apache-2.0
"""Documentation only: the action plugin of this name runs the binary."""

from __future__ import annotations

DOCUMENTATION = r"""
module: ipvs_purge
short_description: Remove kube-proxy's IPVS services and kube-ipvs0 from a node
version_added: 0.1.0
description:
  - Removes kube-proxy's virtual services one by one, then C(kube-ipvs0), then those of its ipsets
    that nothing uses. The IPVS table is never flushed.
  - A service is kube-proxy's if its ipsets, C(kube-ipvs0) or O(service_cidrs) show that. Those of
    kube-vip, keepalived or kube-router stay.
  - Refuses while a kube-proxy runs in the node's network namespace, unless there is nothing to
    remove. Check mode shows its preview at once, and warns that a real run would be refused.
  - IPVS mode also writes iptables rules, so run M(unproxy.kube.netfilter_purge) too, with the same
    options and in either order.
author:
  - The unproxy.kube contributors (!UNKNOWN)
extends_documentation_fragment:
  - unproxy.kube.node
  - unproxy.kube.node.purge
options:
  kubelet:
    description:
      - The node has left its cluster, so refuse while kubelet runs.
    type: bool
    default: false
    version_added: 0.4.0
seealso:
  - module: unproxy.kube.netfilter_purge
  - module: unproxy.kube.kube_proxy_info
"""

EXAMPLES = r"""
- name: Remove kube-proxy's virtual services, but none on the API server's virtual address
  unproxy.kube.ipvs_purge:
    exclude_cidrs: [192.0.2.100]
  become: true

- name: Clean a node where kube-ipvs0 and the ipsets were deleted by hand
  unproxy.kube.ipvs_purge:
    service_cidrs: [10.233.0.0/18]
  become: true
"""

RETURN = r"""
removed:
  description:
    - How many objects of each kind were removed, or in check mode would be.
    - The kinds are C(ipvs_services), C(devices), C(addresses), C(ipsets),
      C(connection_routes), C(connection_sockets) and C(connection_tables). One with no object is
      left out.
  returned: success, and after a failure that changed something
  type: dict
  sample: {ipvs_services: 42}
connections:
  description: What became of the connections that were open through what was removed.
  returned: success, and after a failure that changed something
  type: dict
  contains:
    kept:
      description: How many stay open, or in check mode would.
      type: int
    carried:
      description: How many of those were handed from IPVS to netfilter.
      type: int
    lost:
      description: How many broke, or in check mode would.
      type: int
kept:
  description: What looked like kube-proxy's and stayed. A very long list is cut short.
  returned: always
  type: list
  elements: dict
  contains:
    object:
      description: What stayed.
      type: str
    reason:
      description: Who else uses it, or which option protects it.
      type: str
"""
