# SPDX-License-Identifier: Apache-2.0
"""Documentation only: the action plugin of this name runs the binary."""

from __future__ import annotations

DOCUMENTATION = r"""
module: netfilter_purge
short_description: Remove kube-proxy's rules, sets, counters and flows from a node
version_added: 0.1.0
description:
  - Removes kube-proxy's iptables chains and hooks (nft and legacy, IPv4 and IPv6), its nftables
    tables, ipsets and nfacct counters, and the conntrack flows that they leave stale.
  - Other owners' rules keep their order and counters, and no policy changes. What a foreign rule
    still uses stays, and RV(kept) says why.
  - Refuses while a kube-proxy runs in the node's network namespace. Check mode
    shows its preview at once, and warns that a real run would be refused.
author:
  - The unproxy.kube contributors (!UNKNOWN)
extends_documentation_fragment:
  - unproxy.kube.node
  - unproxy.kube.node.purge
options:
  kubelet:
    description:
      - Also remove kubelet's chains, on a node after C(kubeadm reset). Refused while kubelet runs.
      - Sets C(net.ipv4.conf.all.route_localnet) to 0 first, since those chains guard it.
      - Cannot be combined with O(keep_mode), or with a single one of O(backends).
    type: bool
    default: false
  conntrack:
    description:
      - Which flows to the removed Services are deleted.
      - V(all) also breaks TCP connections that were opened through kube-proxy.
    type: str
    choices: [udp, all, none]
    default: udp
  backends:
    description:
      - Naming one iptables backend removes that backend's chains and nothing else.
      - No O(force) is needed where the running kube-proxy provably writes the other backend.
    type: list
    elements: str
    choices: [nft, legacy]
    default: [nft, legacy]
  saved_rules:
    description:
      - What to do about files that would load kube-proxy's state at boot, such as
        C(/etc/iptables/rules.v4).
      - V(purge) removes kube-proxy's lines from them, and leaves a backup beside each. It
        needs both O(backends).
    type: str
    choices: [warn, purge]
    default: warn
seealso:
  - module: unproxy.kube.ipvs_purge
  - module: unproxy.kube.kube_proxy_info
"""

EXAMPLES = r"""
- name: Remove what iptables and IPVS mode left, after a switch to nftables
  unproxy.kube.netfilter_purge:
    keep_mode: nftables
  become: true

- name: Remove what kube-proxy wrote before the node moved from the legacy backend to nft
  unproxy.kube.netfilter_purge:
    backends: [legacy]
  become: true

- name: Remove all of kube-proxy's rules
  unproxy.kube.netfilter_purge:
  become: true

- name: Clean a node after kubeadm reset, with the rules that it loads at boot
  unproxy.kube.netfilter_purge:
    kubelet: true
    conntrack: all
    saved_rules: purge
  become: true
"""

RETURN = r"""
backups:
  description: The copies of the rule files that O(saved_rules=purge) edited.
  returned: success, and after a failure that edited a file
  type: list
  elements: str
removed:
  description:
    - How many objects of each kind were removed, or in check mode would be.
    - The kinds are C(chains), C(hooks), C(rules), C(nftables_tables), C(ipsets), C(counters),
      C(flows), C(saved_lines), C(sysctls), C(connection_routes), C(connection_sockets) and
      C(connection_tables). One with
      no object is left out.
  returned: success, and after a failure that changed something
  type: dict
  sample: {chains: 104, hooks: 26}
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
