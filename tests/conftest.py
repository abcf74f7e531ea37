import inspect
import os
import platform
import re
import subprocess

import pytest

from lab import tools
from scripts import dist


def pytest_itemcollected(item):
    """A client counts a connection that is a second late as lost, so no other lab may compete."""
    if re.search(r"(Client|under_traffic|lose_nothing)\(", inspect.getsource(item.function)):
        item.add_marker("alone")


@pytest.fixture(scope="session")
def tarball(tmp_path_factory):
    """What `make dist` wrote, or with UNPROXY_BIN set, a tarball of those binaries."""
    if os.environ.get("UNPROXY_BIN"):
        return dist.pack({platform.machine(): tools.BIN}, tmp_path_factory.mktemp("dist"))
    path = tools.ROOT / "dist" / dist.tarball_name()
    assert path.exists(), "run `make dist` first"
    return path


@pytest.fixture(scope="session")
def installed(tarball, tmp_path_factory):
    """A collections path outside the checkout, with the tarball installed."""
    path = tmp_path_factory.mktemp("installed")
    subprocess.run(
        [tools.ansible("ansible-galaxy"), "collection", "install", "--offline", tarball],
        env=tools.ansible_environment(path),
        stdin=subprocess.DEVNULL,
        check=True,
    )
    assert (path / "ansible_collections/unproxy/kube/libexec").is_dir()
    return path
