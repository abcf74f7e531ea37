# SPDX-License-Identifier: Apache-2.0
from __future__ import annotations


class ModuleDocFragment:
    DOCUMENTATION = r"""
options:
  keep_mode:
    description:
      - Leave all that this mode of kube-proxy uses, so that only what other modes left is removed.
      - V(configured) takes the mode from O(config_file). An empty mode there is the default of the
        kube-proxy that runs. If none runs it is iptables, unless the node has only nftables
        mode's rules.
    type: str
    choices: [none, iptables, ipvs, nftables, configured]
    default: none
  config_file:
    description:
      - A KubeProxyConfiguration on the node, as YAML or JSON.
      - Its C(ipvs.excludeCIDRs) join O(shared_cidrs).
    type: path
  exclude_cidrs:
    description:
      - IPVS services, addresses and flows in these ranges stay, even if they are kube-proxy's.
      - A bare address is a /32 or a /128.
    type: list
    elements: str
    default: []
  shared_cidrs:
    description:
      - Ranges that kube-proxy shared with another balancer, such as kube-vip or keepalived.
      - In them an IPVS service is kube-proxy's only if kube-proxy's ipsets list it.
    type: list
    elements: str
    default: []
  service_cidrs:
    description:
      - Ranges whose IPVS services are kube-proxy's, on a node that has lost its ipsets and
        kube-ipvs0.
    type: list
    elements: str
    default: []
requirements:
  - Linux on x86_64 or aarch64, with a shell. No Python and no firewall programs.
  - Root, so use C(become).
"""

    PURGE = r"""
options:
  force:
    description:
      - Purge even if a kube-proxy runs in this network namespace.
      - The Services that the purged rules serve then fail on the node until kube-proxy's next full
        sync, which can be an hour away.
      - Not needed where the running kube-proxy reports that it has synced in O(keep_mode).
    type: bool
    default: false
  wait_timeout:
    description:
      - Seconds to wait for kube-proxy to exit, for the xtables lock, or for a busy ruleset.
    type: int
    default: 30
  keep_connections:
    description:
      - Keep the connections that are open through kube-proxy. Those through IPVS are handed to
        netfilter, and pause for a moment. Give both purges the same value.
      - What they need stays on the node until a purge finds them closed. With V(false) a purge
        removes it at once, and counts the connections that break.
      - By default they are kept where kubelet runs.
    type: bool
attributes:
  check_mode:
    description: Reports what a run would remove and keep, and changes nothing.
    support: full
  diff_mode:
    description: Lists what is removed, with the objects of single Services summed up.
    support: full
  idempotent:
    description: A second run changes nothing, and a run that was killed is finished by the next.
    support: full
"""
