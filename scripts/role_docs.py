"""Copies the shared variables into the argument spec of each role that takes them.

ansible-doc reads one file for a role, and an argument spec cannot include another. The copies have
an entry point of their own, which Ansible never validates: it would refuse a blank value.
"""

import re
from collections.abc import Callable
from pathlib import Path

ROLES = Path(__file__).resolve().parents[1] / "roles"
HEADING = """\
  # From here on, `make role-docs` writes this file from those of the roles common and rollout.
  shared:
    short_description: The role's other variables, which it shares with other roles
    description: Set them like those of C(main). This is no task file.
    options:
"""
CONNECTION = ("api_host", "kubeconfig", "context", "node_name", "kubespray", "report")
RANGES = ("exclude_cidrs", "shared_cidrs", "service_cidrs")
OF_A_REMOVAL = ("rehearse", "restart_agents")
OF_A_PURGE = ("conntrack", "saved_rules", "keep_connections")
OF_A_WAY_FORWARD = ("drain", "drain_timeout", "move_felix", "apply_tasks")
TAKES: dict[str, Callable[[str], bool]] = {
    "audit": lambda name: (
        name in (*CONNECTION, *RANGES, "saved_rules", "skip_checks", "restart_agents", "move_felix")
    ),
    "remove": lambda name: name != "move_felix",
    "reset": lambda name: name in (*RANGES, "conntrack", "saved_rules", "wait_timeout"),
    "restore": lambda name: name not in (*OF_A_REMOVAL, *OF_A_PURGE, *OF_A_WAY_FORWARD),
    "switch_mode": lambda name: name not in OF_A_REMOVAL,
    "verify": lambda name: name in CONNECTION or name.startswith("probe"),
}


def spec_file(role: str) -> Path:
    return ROLES / role / "meta/argument_specs.yml"


def wanted(role: str) -> str:
    sources = "".join(spec_file(it).read_text() for it in ("rollout", "common"))
    options = re.finditer(r"^ {6}unproxy_(\w+):\n(?: {8}.*\n)+", sources, re.M)
    own, _, _ = spec_file(role).read_text().partition(HEADING)
    return own + HEADING + "".join(it[0] for it in options if TAKES[role](it[1]))


if __name__ == "__main__":
    for each in TAKES:
        spec_file(each).write_text(wanted(each))
