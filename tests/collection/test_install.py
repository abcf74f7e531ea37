"""Every way to install the collection ends in a real purge, run from outside the checkout."""

import os
import shutil
import subprocess

import pytest

from lab import nodes, tools

RESET = ("ansible-playbook", "unproxy.kube.reset")
PURGE = ("ansible", "all", "-m", "unproxy.kube.netfilter_purge")
INSTALL = ("ansible-galaxy", "collection", "install")


def path_without_cargo():
    folders = os.environ["PATH"].split(":")
    return ":".join(folder for folder in folders if not shutil.which("cargo", path=folder))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit on main, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", f"--git-dir={folder}", f"--work-tree={tools.ROOT}"]
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", "init", "--quiet", "--bare", "-b", "main", folder], check=True)
    subprocess.run([*git, "add", "--all"], cwd=tools.ROOT, check=True)
    subprocess.run([*git, *author, "commit", "--quiet", "--message=All"], check=True)
    return folder


@pytest.fixture
def from_git(repository, ansible, tmp_path):
    path = tmp_path / "collections"
    ansible(*INSTALL, f"git+file://{repository},main", path=path)
    assert not (path / "ansible_collections/unproxy/kube/libexec").exists()
    return path


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
def test_the_tarball(node, ansible, tarball, tmp_path, core):
    ansible(*INSTALL, tarball, path=tmp_path, core=core)
    ansible(*RESET, path=tmp_path, core=core, env={"PATH": path_without_cargo()})
    assert nodes.kube_proxy_state(node) == []


def test_a_requirements_file(node, ansible, tarball, tmp_path):
    requirements = tmp_path / "requirements.yml"
    requirements.write_text(f"collections:\n  - name: {tarball}\n    type: file\n")
    ansible(*INSTALL, "-r", requirements, path=tmp_path)
    ansible(*RESET, path=tmp_path)
    assert nodes.kube_proxy_state(node) == []


def test_git_and_a_checkout_compile_once(lab, node, ansible, from_git, tmp_path):
    fleet = [node, *(nodes.add_node(lab, f"node{n}", "1.34-nftables-nft") for n in (2, 3))]
    lab.inventory({"kube_node": [host.name for host in fleet]})
    calls, spy = tmp_path / "calls", tmp_path / "cargo"
    spy.write_text(f'#!/bin/sh\necho "$*" >>{calls}\nexec {shutil.which("cargo")} "$@"\n')
    spy.chmod(0o755)
    env = {
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        # Only to spare the test minutes of optimising.
        "CARGO_PROFILE_RELEASE_LTO": "off",
        "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
        "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
    }

    assert "compiling rollout_node for x86_64" in ansible(*RESET, path=from_git, env=env)
    assert [nodes.kube_proxy_state(host) for host in fleet] == [[], [], []]
    assert len(calls.read_text().splitlines()) == 1, "one for both modules and all forks"
    ansible("ansible-galaxy", "collection", "verify", "--offline", "unproxy.kube", path=from_git)

    # The cache goes by the sources, so it serves the checkout as well.
    node.run(nodes.LOAD, "1.34-nftables-nft")
    ansible(*RESET, path=tools.ROOT, env=env | {"UNPROXY_BIN": ""})
    assert nodes.kube_proxy_state(node) == []
    assert len(calls.read_text().splitlines()) == 1

    with open(from_git / "ansible_collections/unproxy/kube/src/lib.rs", "a") as source:
        source.write("// An edit must not be served from the cache.\n")
    spy.write_text("#!/bin/sh\necho 'error: on purpose' >&2\nexit 101\n")
    assert "cargo failed: error: on purpose" in ansible(*PURGE, path=from_git, env=env, status=2)


def test_where_nothing_can_be_compiled_both_remedies_are_given(node, ansible, from_git, tmp_path):
    before = nodes.firewall(node)
    (tmp_path / "file").touch()
    for cause, env in {
        "cargo is not on the controller's PATH": {"PATH": path_without_cargo()},
        "UNPROXY_COMPILE forbids": {"UNPROXY_COMPILE": "false"},
        "XDG_CACHE_HOME moves that": {"XDG_CACHE_HOME": str(tmp_path / "file")},
    }.items():
        cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        said = ansible(*PURGE, path=from_git, env=cache | env, status=2)
        assert cause in said
        assert "libexec/x86_64 has no rollout_node for this x86_64 host" in said
        assert "Either install the release tarball" in said
        assert "needs Rust on the controller" in said
    assert nodes.firewall(node) == before
