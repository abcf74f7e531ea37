"""Kubeconfigs as people and tools write them, against the real API server."""

import base64
import json
import textwrap

import pytest
import yaml

from lab import tools
from lab.control_plane import ADDRESS

CLOSED = "http://127.0.0.1:1"


@pytest.fixture
def admin(start):
    return yaml.safe_load((start.cluster.control.files / "admin.conf").read_text())


@pytest.fixture
def run(start):
    """With these texts as the files of KUBECONFIG."""
    cluster = start.cluster

    def run(*texts, encoding="utf-8", **variables):
        files = [cluster.lab.folder / f"shape{number}.conf" for number in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_text(text if isinstance(text, str) else yaml.safe_dump(text), encoding)
        variables["KUBECONFIG"] = ":".join(map(str, files))
        words = ["env", "-i", *map("=".join, variables.items()), tools.binary("kube_proxy_remove")]
        words += ["--check", "skip_checks=replacement", "wait_timeout=0"]
        return json.loads(cluster.nodes[0].run(*words, check=False).stdout)["msg"]

    start.restore()
    return run


def changed(admin, server=None, user=None, **more):
    cluster = {**admin["clusters"][0]["cluster"], **(server or {})}
    return {
        **admin,
        "clusters": [{**admin["clusters"][0], "cluster": cluster}],
        "users": [{**admin["users"][0], **({"user": user} if user else {})}],
        **more,
    }


def test_every_shape_that_kubectl_takes_works(start, admin, run):
    folder, text = start.cluster.lab.folder, yaml.safe_dump(admin)
    authority = admin["clusters"][0]["cluster"]["certificate-authority-data"]
    (folder / "beside.crt").write_bytes(base64.b64decode(authority))
    (folder / "beside.token").write_text(f"{start.cluster.api.token}\n")
    unused = {"name": "old", "user": {"auth-provider": {"name": "gcp", "config": None}}}
    relative = {"certificate-authority-data": "", "certificate-authority": "beside.crt"}
    shapes = {
        "wrapped base64": [
            changed(admin, {"certificate-authority-data": textwrap.fill(authority, 76) + "\n"})
        ],
        "unused entries": [
            changed(
                admin,
                users=[unused, *admin["users"]],
                contexts=[{"name": "half", "context": {}}, *admin["contexts"]],
            )
        ],
        "empty fields": [
            changed(admin, {"tls-server-name": "", "proxy-url": "", "extensions": [{"name": "a"}]})
        ],
        "files beside it": [changed(admin, relative, {"tokenFile": "beside.token"})],
        "a key twice": [f"current-context: gone\n{text}"],
        "JSON": [json.dumps(admin, indent="\t")],
        "Windows line ends": [text.replace("\n", "\r\n")],
        "several files": ["", 'current-context: ""', admin, changed(admin, {"server": CLOSED})],
    }
    said = {name: run(*files) for name, files in shapes.items()}
    said |= {name: run(text, encoding=name) for name in ("utf-16", "utf-8-sig")}
    assert {name: it for name, it in said.items() if "would be" not in it} == {}


def test_no_proxy_is_held_against_the_server(admin, run):
    assert "cannot reach" in run(admin, https_proxy=CLOSED, no_proxy="127.0.0.1")
    for direct in (ADDRESS, "example.org, 192.168.77.0/24", "*"):
        assert "would be" in run(admin, HTTPS_PROXY=CLOSED, NO_PROXY=direct)
    assert "cannot reach" in run(changed(admin, {"proxy-url": CLOSED}), NO_PROXY="*")


def test_a_kubeconfig_that_cannot_work_says_why(admin, run):
    for config, words in [
        (changed(admin, {"server": f"{ADDRESS}:6443"}), "its server is not a URL"),
        (changed(admin, {"server": None}), "its server is not a URL"),
        (changed(admin, clusters=[]), "it lacks the cluster of context"),
        (changed(admin, user={"tokenFile": "none"}), "cannot read its tokenFile"),
        (changed(admin, user={"token": "two\nlines"}), "its token holds a line break"),
        ("just words", "not a valid kubeconfig"),
        ("users: [", "not a valid kubeconfig"),
    ]:
        assert words in run(config)
