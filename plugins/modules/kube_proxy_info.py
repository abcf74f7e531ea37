# SPDX-License-Identifier: Apache-2.0
"""Documentation only: the action plugin of this name runs the binary."""

from __future__ import annotations

DOCUMENTATION = r"""
module: kube_proxy_info
short_description: Report what kube-proxy has on a node, and whether Services answer
version_added: 0.1.0
description:
  - Tells whether kube-proxy runs and what starts it, which modes and backends left state, and what
    a purge with the same options would remove and keep.
  - Can also open TCP connections from the node, to show that a Service answers.
author:
  - The unproxy.kube contributors (!UNKNOWN)
extends_documentation_fragment:
  - unproxy.kube.node
attributes:
  check_mode:
    description: Runs as usual, since it changes nothing.
    support: full
  diff_mode:
    description: There is never a change to show.
    support: N/A
  idempotent:
    description: Changes nothing.
    support: full
options:
  keep_connections:
    description:
      - Judge as a purge with this option would. The routes and tables that connections carried over
        from IPVS still need are then in RV(kept), and not in RV(found).
      - By default it is on where kubelet runs, as for the purges.
    type: bool
  kubelet:
    description:
      - Count kubelet's chains as something to remove.
    type: bool
    default: false
  node_addresses:
    description:
      - The Node's primary addresses, on which nftables mode serves node ports by default.
      - Without them, RV(hazards) cannot tell which other addresses would stop answering.
    type: list
    elements: str
    default: []
    version_added: 0.2.0
  pod_cidrs:
    description:
      - The ranges of the cluster's pods, by which RV(hazards) judges firewall rules.
      - By default the C(clusterCIDR) of the running kube-proxy.
    type: list
    elements: str
    default: []
    version_added: 0.2.0
  kubelet_version:
    description:
      - As the Node reports it, such as V(v1.34.3). Up to 1.26, kubelet makes C(KUBE-MARK-MASQ).
      - Without it, RV(hazards) goes by the chains that such a kubelet leaves until the next boot.
    type: str
    version_added: 0.2.0
  felix_moves:
    description:
      - Calico's Felix will move to nftables together with kube-proxy.
      - RV(hazards) then also says whether iptables' FORWARD chain would cut the pods off.
    type: bool
    default: false
    version_added: 0.4.0
  saved_rules:
    description:
      - With V(purge), RV(hazards) also has the traffic that the rule files loaded at boot would
        drop once kube-proxy's lines are out of them. No file is changed.
    type: str
    choices: [warn, purge]
    default: warn
    version_added: 0.2.0
  probe:
    description:
      - Targets to connect to, each as C(address:port) or C([address]:port).
      - A target that does not answer sets RV(reachable) to false, and does not fail the task.
    type: list
    elements: str
    default: []
  probe_attempts:
    description:
      - How often a target is tried at most, half a second apart.
    type: int
    default: 3
  probe_timeout:
    description:
      - Seconds that one attempt may take.
    type: int
    default: 2
seealso:
  - module: unproxy.kube.netfilter_purge
  - module: unproxy.kube.ipvs_purge
"""

EXAMPLES = r"""
- name: Look at the node
  unproxy.kube.kube_proxy_info:
  become: true
  register: node

- name: Say which modes have state there
  ansible.builtin.debug:
    var: node.modes

- name: Try the kubernetes Service from the node
  unproxy.kube.kube_proxy_info:
    probe: ["10.233.0.1:443"]
    probe_attempts: 1
  become: true
"""

RETURN = r"""
modes:
  description: The modes of kube-proxy that have state on the node, O(keep_mode) included.
  returned: success
  type: list
  elements: str
  sample: [ipvs]
backends:
  description: The iptables backends that hold kube-proxy's chains.
  returned: success
  type: list
  elements: str
  sample: [nft]
found:
  description: How many objects of each kind a purge would remove.
  returned: success
  type: dict
  sample: {chains: 104, hooks: 26}
clean:
  description: Whether a purge would remove nothing.
  returned: success
  type: bool
running:
  description: Whether a kube-proxy runs in the node's network namespace.
  returned: success
  type: bool
processes:
  description: The kube-proxy processes in the node's network namespace.
  returned: success
  type: list
  elements: dict
  contains:
    pid:
      description: The process id.
      type: int
    started_by:
      description: One of C(daemonset), C(static_pod), C(unit), C(embedded) and C(process).
      type: str
    detail:
      description: The manifest, unit or program concerned.
      type: str
    mode:
      description: The mode that the process itself reports, or null if it does not answer.
      type: str
    synced:
      description: Whether its health check says that it has written its rules.
      type: bool
    programs:
      description:
        - The firewall programs, C(conntrack) and C(modprobe) that its C(PATH) finds in its own
          root, each with the path that it sees.
      type: dict
      sample: {iptables: /usr/sbin/iptables}
      version_added: 0.2.0
    path:
      description: Its C(PATH) variable, or null if the process cannot be seen.
      type: str
      version_added: 0.2.0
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
sysctls:
  description: The present values of the sysctls that kube-proxy sets. A purge leaves them.
  returned: success
  type: dict
kernel:
  description: The kernel's release.
  returned: success
  type: str
supported_modes:
  description: The modes of kube-proxy that this kernel can run.
  returned: success
  type: list
  elements: str
relies_on_accept_rules:
  description: A sentence for each kind of traffic that would be dropped without kube-proxy's rules.
  returned: success
  type: list
  elements: str
hazards:
  description:
    - What a change would break on this node, under the keys C(remove), C(iptables), C(ipvs) and
      C(nftables). There is nothing under the mode that runs.
    - Each has C(refusals), a list of C(check), C(problem) and C(remedy), and C(warnings), a list of
      sentences.
  returned: success
  type: dict
  version_added: 0.2.0
foreign_ipvs_services:
  description: IPVS services that are not kube-proxy's. A very long list is cut short.
  returned: success
  type: list
  elements: dict
  contains:
    service:
      description: Its protocol, address and port, or its firewall mark.
      type: str
    excluded:
      description: Whether it is inside O(exclude_cidrs) or O(shared_cidrs).
      type: bool
probes:
  description: The outcome for each target of O(probe).
  returned: success
  type: list
  elements: dict
  contains:
    target:
      description: The address and port.
      type: str
    ok:
      description: Whether it accepted a connection.
      type: bool
    error:
      description: Why the last attempt failed.
      type: str
    served_by_kube_proxy:
      description:
        - Whether kube-proxy's state on this node, of a mode other than O(keep_mode), still serves
          the target. If so, an answer proves nothing about a replacement.
      type: bool
reachable:
  description: Whether every target of O(probe) answered.
  returned: success
  type: bool
"""
