"""A stand-in for Kubespray's folder, with the traits of release 2.31.0 that the wrappers meet.

Its settings are role defaults, which end with its plays. Its playbooks are imports, it makes
k8s_cluster for the hosts within --limit, it has a role called `reset`, and it loads the network
plugin's role while it runs. In place of flushing a firewall it fails.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from lab import tools

INSTALLED = "the stand-in installs the network plugin"
RESET = "the stand-in resets the node"
PLUGINS = ["calico", "cilium", "custom_cni", "flannel", "kube-router"]

DEFAULTS = {
    "kube_config_dir": "/etc/kubernetes",
    "kube_network_plugin": "calico",
    "kube_proxy_mode": "ipvs",
    "kube_proxy_remove": False,
    "flush_iptables": True,
}
ROLES: dict[str, list[dict[str, Any]]] = {
    "network_plugin": [
        {
            "include_role": {
                "name": "network_plugin/any",
                "apply": {"tags": ["{{ kube_network_plugin }}", "network"]},
            },
            "tags": PLUGINS,
        }
    ],
    "network_plugin/any": [{"debug": {"msg": INSTALLED}}],
    "reset": [
        {"debug": {"msg": RESET}, "tags": ["files"]},
        {"fail": {"msg": "flushed"}, "when": "flush_iptables", "tags": ["iptables"]},
        {"fail": {"msg": "cleared IPVS"}, "when": "kube_proxy_mode == 'ipvs'"},
    ],
}
PLAYS = {
    "cluster": ("k8s_cluster", "network_plugin", "network"),
    "upgrade-cluster": ("k8s_cluster", "network_plugin", "network"),
    "reset": ("k8s_cluster", "reset", "reset"),
    "remove-node": ("{{ node | default('nobody') }}", "reset", "reset"),
}


def wrapper(folder: Path, name: str) -> str:
    """The documented wrapper of Kubespray's playbook `name`, beside the stand-in for that."""
    _write(folder / "playbooks/roles/kubespray_defaults/defaults/main.yml", DEFAULTS)
    for role, tasks in ROLES.items():
        _write(folder / f"playbooks/roles/{role}/tasks/main.yml", tasks)
    hosts, role, tag = PLAYS[name]
    grouping = {"tags": ["always"], "tasks": [{"group_by": {"key": "k8s_cluster"}}]}
    plays: list[dict[str, Any]] = [
        {"hosts": "kube_control_plane:kube_node", **grouping},
        {"hosts": hosts, "roles": ["kubespray_defaults", {"role": role, "tags": [tag]}]},
    ]
    _write(folder / f"playbooks/{name}.yml", [it | {"gather_facts": False} for it in plays])
    _write(folder / f"{name}.yml", [{"import_playbook": f"playbooks/{name}.yml"}])
    return str(shutil.copy(tools.ROOT / f"docs/examples/kubespray-{name}.yml", folder))


def _write(file: Path, content: object) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))
