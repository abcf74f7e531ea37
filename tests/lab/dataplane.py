"""A stand-in for a replacement's dataplane: nftables rules that serve the lab's Services.

They come ahead of kube-proxy's rules, as eBPF programs do. The tables are called `stand-in`.
"""

from lab.api import PORT
from lab.control_plane import ADDRESS, ADDRESS6
from lab.hosts import Host
from lab.replacements import API_SERVICE, NODE_PORT, WEB_SERVICE
from lab.traffic import BACKEND_PORT

DNS_SERVICE = ("10.96.0.10", 53)
WEB_SERVICE6 = ("fd00:96::80", 80)
DNS_SERVICE6 = ("fd00:96::10", 53)

FAULTS = {
    "all": {"ip": "", "ip6": ""},
    "one Service": {"ip": f"ip daddr {WEB_SERVICE[0]}"},
    "all but kubernetes": {"ip": f"ip daddr != {API_SERVICE[0]}", "ip6": ""},
    "UDP": {"ip": "meta l4proto udp", "ip6": "meta l4proto udp"},
    "pods": {"ip": "iifname pod", "ip6": "iifname pod"},
    "IPv6": {"ip6": ""},
    "node ports": {"ip": "fib daddr type local", "ip6": "fib daddr type local"},
    "other hosts": {"ip": "iifname eth0", "ip6": "iifname eth0"},
}
"""What a broken dataplane does not serve, as a match for each family."""


def _table(family: str, server: str, web: str, dns: str, priority: int, more: str = "") -> str:
    backend = f"dnat to {server}:{BACKEND_PORT}"
    return f"""
        add table {family} stand-in
        flush table {family} stand-in
        table {family} stand-in {{
          chain services {{
            {more}
            {family} daddr {web} tcp dport {WEB_SERVICE[1]} {backend}
            {family} daddr {dns} udp dport {DNS_SERVICE[1]} {backend}
            fib daddr type local tcp dport {NODE_PORT} {backend}
          }}
          chain output {{ type nat hook output priority {priority}; jump services; }}
          chain prerouting {{ type nat hook prerouting priority {priority}; jump services; }}
          chain postrouting {{ type nat hook postrouting priority 90; ct status dnat masquerade; }}
        }}
    """


def start(host: Host, priority: int = -110) -> None:
    """Also repairs a broken one."""
    api = f"ip daddr {API_SERVICE[0]} tcp dport {API_SERVICE[1]} dnat to {ADDRESS}:{PORT}"
    tables = _table("ip", ADDRESS, WEB_SERVICE[0], DNS_SERVICE[0], priority, api)
    tables += _table("ip6", f"[{ADDRESS6}]", WEB_SERVICE6[0], DNS_SERVICE6[0], priority)
    host.run("nft", "-f", "-", input=tables)


def serve(host: Host, target: tuple[str, int]) -> None:
    """One more IPv4 address, over TCP."""
    rule = f"ip daddr {target[0]} tcp dport {target[1]} dnat to {ADDRESS}:{BACKEND_PORT}"
    host.run("nft", f"add rule ip stand-in services {rule}")


def stop(host: Host) -> None:
    each = "add table {0} stand-in; delete table {0} stand-in;"
    host.run("nft", each.format("ip") + each.format("ip6"))


def breaking(fault: str = "all") -> list[str]:
    """The command that gives a host's dataplane one of the `FAULTS`."""
    rules = FAULTS[fault].items()
    return ["nft", ";".join(f"insert rule {it} stand-in services {to} return" for it, to in rules)]


def damage(host: Host, fault: str = "all") -> None:
    host.run(*breaking(fault))
