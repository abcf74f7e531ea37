"""A node of the lab cluster that is a QEMU guest, for a kernel with IPVS. It is reached by SSH.

The control plane stays outside: emulated, it would take minutes to start.
"""

import json
import shlex
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lab import tools
from lab.api import eventually
from lab.control_plane import ADDRESS, HOST, ControlPlane
from lab.hosts import Host, Lab

GUEST = tools.ROOT / "tests/lab/guest"

BOOT = """
modprobe virtio_net
# Whatever this machine's profile starts would take seconds in every SSH session.
if [ -e ~/.bashrc ]; then mount --bind /dev/null ~/.bashrc; fi
ip link set eth0 address "$3" up
ip address add "$2/24" dev eth0
mkdir -p /run/sshd /run/lab
/usr/sbin/sshd -e -f /dev/null -h "$1" -o "AuthorizedKeysFile $1.pub" -o StrictModes=no \\
  -o "SetEnv PATH=$PATH UNPROXY_GUEST=1" -o "Subsystem sftp internal-sftp" -o PidFile=/run/sshd.pid
"""
WITHOUT_INIT = "exec sleep infinity"
# The real systemd, with none of this machine's units. The archive stands in for the disk.
WITH_SYSTEMD = f"""
ip route add default via {ADDRESS}
rm -rf /etc/systemd/system /etc/machine-id
mkdir -p /etc/systemd/system /run/lab/units
echo "$3$3$3" | tr -d : | cut -c -32 >/etc/machine-id
if [ -e "$1.disk" ]; then tar -C / -xf "$1.disk"; fi
for target in sysinit basic multi-user shutdown; do
  printf '[Unit]\\nDefaultDependencies=no\\n' >"/run/lab/units/$target.target"
done
export SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/systemd/system:/run/lab/units
export SYSTEMD_GENERATOR_PATH=/run/lab/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/lab/none
exec /lib/systemd/systemd --unit=multi-user.target --log-target=kmsg
"""


class GuestHost(Host):
    """Its pid and namespace are those of the host that QEMU runs on."""

    def __init__(self, lab: Lab, name: str) -> None:
        super().__init__(**{**asdict(lab.host(HOST)), "name": name})
        self.ssh_config = ssh_config(lab, name)

    def command(self, *words: str | Path) -> list[str]:
        return ["ssh", "-F", str(self.ssh_config), self.name, "exec", shlex.join(map(str, words))]

    def start(self, *words: str | Path, **options: Any) -> subprocess.Popen[Any]:
        """One that logs to a file gets a terminal, whose hang-up ends it with the SSH client."""
        ssh, *rest = self.command(*words)
        terminal = ["-tt"] if "stderr" in options else []
        return subprocess.Popen([ssh, *terminal, *rest], **{"stdin": subprocess.DEVNULL, **options})


def ssh_config(lab: Lab, name: str) -> Path:
    return lab.folder / f"{name}.ssh_config"


def node(lab: Lab, name: str) -> Host:
    """The guest of that name, or else the lab host."""
    return GuestHost(lab, name) if ssh_config(lab, name).exists() else lab.host(name)


def boot(control: ControlPlane, name: str, address: str, systemd: bool = False) -> Host:
    lab = control.lab
    key, socket = lab.folder / f"{name}.key", lab.folder / f"{name}.ssh"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    subprocess.run([GUEST, "--prepare"], check=True)
    control.host.sh('ip tuntap add "$1" mode tap; ip link set "$1" up master lan', f"tap-{name}")
    # The connection starts inside the lab, and ends with it.
    ssh_config(lab, name).write_text(f"""
        ProxyCommand {shlex.join(control.host.command("busybox", "nc", address, "22"))}
        User root
        IdentityFile {key}
        StrictHostKeyChecking no
        UserKnownHostsFile /dev/null
        LogLevel ERROR
        BatchMode yes
        KexAlgorithms curve25519-sha256
        ControlMaster auto
        ControlPersist yes
        ControlPath {socket}
    """)
    variables = {
        "ansible_connection": "ssh",
        "ansible_ssh_args": f"-F {ssh_config(lab, name)}",
        "ansible_control_path": str(socket),
        # Every program that starts in the guest costs a good part of a second.
        "ansible_remote_tmp": "/run/ansible",
        "ansible_ssh_use_tty": False,
        "unproxy_api_host": HOST,
    }
    (lab.folder / "host_vars").mkdir(exist_ok=True)
    (lab.folder / f"host_vars/{name}.json").write_text(json.dumps(variables))
    return _start(control, name, address, systemd)


def reboot(control: ControlPlane, name: str, address: str, *kept: str) -> None:
    """Cuts the power of a guest with systemd. The next one has only these of its files."""
    host, disk = GuestHost(control.lab, name), control.lab.folder / f"{name}.key.disk"
    with open(disk, "wb") as archive:
        pack = host.command("tar", "-C", "/", "--ignore-failed-read", "-cf", "-", *kept)
        subprocess.run(pack, stdin=subprocess.DEVNULL, stdout=archive, check=True)
    host.sh("setsid --fork sh -c 'sleep 1; echo o >/proc/sysrq-trigger' &>/dev/null")
    subprocess.run(["ssh", "-F", host.ssh_config, "-O", "exit", name], check=True)
    carrier = ("ip", "link", "show", f"tap-{name}")
    eventually("the guest is off", lambda: "NO-CARRIER" in control.host.run(*carrier).stdout)
    _start(control, name, address, systemd=True)


def _start(control: ControlPlane, name: str, address: str, systemd: bool) -> Host:
    lab, mac = control.lab, f"02:00:00:00:78:{int(address.rpartition('.')[2]):02x}"
    guest = ["env", f"TMPDIR={lab.folder}", sys.executable, str(GUEST), f"--tap=tap-{name}"]
    script = BOOT + (WITH_SYSTEMD if systemd else WITHOUT_INIT)
    words = ["sh", "-ec", script, "sh", str(lab.folder / f"{name}.key"), address, mac]
    control.daemon(f"guest-{name}", *guest, *["--init"] * systemd, *words)
    host = GuestHost(lab, name)
    is_up = ("systemctl", "is-active", "multi-user.target") if systemd else ("true",)

    def answers() -> bool:
        quiet = subprocess.DEVNULL
        return not subprocess.call(host.command(*is_up), stdin=quiet, stdout=quiet, stderr=quiet)

    eventually("the guest answers", answers, 600)
    return host
