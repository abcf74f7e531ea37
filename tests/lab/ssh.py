"""A real sshd and sudo on a lab host. The account and its rights exist only in its private /etc."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

from lab.api import eventually
from lab.hosts import Host

USER = "deploy"

ACCOUNT = f"""
if ! grep -q ^{USER}: /etc/passwd; then
    echo '{USER}:x:61000:61000::/run/{USER}:/bin/sh' >>/etc/passwd
    echo '{USER}:*:20000::::::' >>/etc/shadow
    echo '{USER}:x:61000:' >>/etc/group
    echo '{USER} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/{USER}
    install -d -o {USER} /run/{USER}
    mkdir /run/sshd
    ssh-keygen -q -t ed25519 -N '' -f /run/host_key
fi
[ -e "$1" ] || ssh-keygen -q -t ed25519 -N '' -f "$1"
install -m 644 "$1.pub" /run/authorized_keys
echo "$2 $(cat /run/host_key.pub)" >>"${{1%/*}}/known_hosts"
"""


@contextlib.contextmanager
def server(host: Host, address: str, key: Path, port: int = 22) -> Iterator[None]:
    """Lets `key` in, which is made if need be. The host's own key goes to known_hosts beside it."""
    host.make_private("/var/log")
    host.sh(ACCOUNT, key, address)
    options = [
        f"ListenAddress={address}:{port}",
        "AuthorizedKeysFile=/run/authorized_keys",
        "Subsystem sftp internal-sftp",
    ]
    command = ["/usr/sbin/sshd", "-D", "-f/dev/null", "-h/run/host_key"]
    process = host.start(*command, *(f"-o{it}" for it in options), stdout=subprocess.DEVNULL)
    try:
        eventually("sshd listens", lambda: host.run("ss", "-Htln", f"sport = {port}").stdout)
        yield
    finally:
        process.terminate()
        process.wait()


def settings(folder: Path) -> dict[str, str]:
    """For an inventory. They leave ansible_ssh_common_args alone."""
    return {
        "ansible_connection": "ssh",
        "ansible_user": USER,
        "ansible_ssh_extra_args": f"-F /dev/null -o UserKnownHostsFile={folder}/known_hosts",
        "ansible_sftp_extra_args": f"-F /dev/null -o UserKnownHostsFile={folder}/known_hosts",
        "ansible_control_path_dir": "/run/ssh-control",
        "ansible_ssh_timeout": "120",
    }
