//! A running kube-proxy: finding it, and telling what starts it.

mod settings;
mod status;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::Result;

use crate::kernel::process::{self, Process};
use crate::model::Backend;
use crate::ownership::Mode;
pub use settings::Settings;
pub use status::Status;

/// Programs that hold kubelet, and may hold kube-proxy.
const DISTRIBUTIONS: [&str; 6] = [
    "k3s",
    "k3s-server",
    "k3s-agent",
    "k3s server",
    "k3s agent",
    "kubelite",
];

const PROGRAMS: [&str; 10] = [
    "iptables",
    "iptables-save",
    "iptables-restore",
    "ip6tables",
    "ip6tables-save",
    "ip6tables-restore",
    "nft",
    "ipset",
    "conntrack",
    "modprobe",
];

pub struct Proxy {
    /// `None` where it cannot be seen, as from a container without the host's process ids.
    process: Option<Process>,
    pub starter: Starter,
}

#[derive(Debug, PartialEq)]
pub enum Starter {
    DaemonSet,
    StaticPod,
    Unit(String),
    /// The program that it is part of.
    Embedded(String),
    Unknown,
}

/// Every kube-proxy in this network namespace.
pub fn running() -> Result<Vec<Proxy>> {
    let mut found = Vec::new();
    for process in process::find(|name| {
        ["kube-proxy", "hyperkube"].contains(&name) || DISTRIBUTIONS.contains(&name)
    })? {
        if DISTRIBUTIONS.contains(&process.name.as_str()) {
            if status::listens_as_proxy(&process)? {
                found.push(Proxy::of(process));
            }
        } else if process.name == "kube-proxy" || is_hyperkube(&process, &["proxy", "kube-proxy"]) {
            found.push(Proxy::of(process));
        }
    }
    if found.is_empty()
        && let Some(listener) = status::unclaimed_server()?
    {
        let unseen = Proxy {
            process: None,
            starter: Starter::Unknown,
        };
        found.push(process::holder(&listener).map_or(unseen, Proxy::of));
    }
    Ok(found)
}

/// A kubelet in this network namespace, or the program that holds one.
pub fn running_kubelet() -> Result<Option<Process>> {
    let found = process::find(|name| {
        ["kubelet", "hyperkube"].contains(&name) || DISTRIBUTIONS.contains(&name)
    })?;
    Ok(found
        .into_iter()
        .find(|it| it.name != "hyperkube" || is_hyperkube(it, &["kubelet"])))
}

fn is_hyperkube(process: &Process, commands: &[&str]) -> bool {
    process
        .arguments()
        .first()
        .is_some_and(|command| commands.contains(&command.as_str()))
}

impl Proxy {
    fn of(process: Process) -> Self {
        let starter = match process.name.as_str() {
            "kube-proxy" | "hyperkube" => match Starter::of_cgroups(&process.cgroups()) {
                // kubelet gives every container this variable, whatever its cgroups look like.
                Starter::Unit(_) | Starter::Unknown
                    if process.variable("KUBERNETES_SERVICE_HOST").is_some() =>
                {
                    Starter::DaemonSet
                }
                starter => starter,
            },
            other => Starter::Embedded(other.to_owned()),
        };
        Self {
            process: Some(process),
            starter,
        }
    }

    pub fn process(&self) -> Option<&Process> {
        self.process.as_ref()
    }

    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(|process| process.pid)
    }

    /// As the process itself tells it. Its config file may be ahead of it.
    pub fn status(&self) -> Result<status::Status> {
        status::ask(self.process.as_ref())
    }

    pub fn settings(&self) -> Settings {
        self.process.as_ref().map(Settings::of).unwrap_or_default()
    }

    /// Its PATH variable.
    pub fn search_path(&self) -> Option<String> {
        self.process.as_ref()?.variable("PATH")
    }

    /// Those of the programs that kube-proxy starts which its image has, with their paths there.
    pub fn programs(&self) -> BTreeMap<&'static str, String> {
        let find = |name| {
            let path = self.process.as_ref()?.find_program(name)?;
            Some((name, path.display().to_string()))
        };
        PROGRAMS.into_iter().filter_map(find).collect()
    }

    /// Whether the `iptables` that it runs is certainly not this backend's.
    pub fn avoids(&self, backend: Backend) -> Result<bool> {
        let other = if backend == Backend::Nft {
            "xtables-legacy-multi"
        } else {
            "xtables-nft-multi"
        };
        let program = self
            .process
            .as_ref()
            .and_then(|process| process.which("iptables"));
        Ok(program
            .as_deref()
            .and_then(Path::file_name)
            .is_some_and(|name| name == other)
            || self.status()?.mode == Some(Mode::Nftables))
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.pid() {
            Some(pid) => write!(out, "pid {pid}, {}", self.starter),
            None => out.write_str(
                "it answers on its metrics port, but its process cannot be seen from here",
            ),
        }
    }
}

impl Starter {
    /// kubelet names a pod's cgroup after its UID, which for a static pod is a hash, not a UUID.
    fn of_cgroups(cgroups: &str) -> Self {
        const HASH_LENGTH: usize = 32;
        const UUID_LENGTH: usize = 36;
        let parts = || cgroups.split(['/', '\n']);
        let uids =
            parts().filter_map(|part| Some(part.rsplit_once("pod")?.1.trim_end_matches(".slice")));
        for uid in uids.filter(|uid| {
            uid.chars()
                .all(|it| it.is_ascii_hexdigit() || "-_".contains(it))
        }) {
            match uid.len() {
                HASH_LENGTH => return Self::StaticPod,
                UUID_LENGTH => return Self::DaemonSet,
                _ => {}
            }
        }
        let unit = parts().rfind(|part| part.ends_with(".service") && !part.starts_with("user@"));
        unit.map_or(Self::Unknown, |unit| Self::Unit(unit.to_owned()))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::DaemonSet => "daemonset",
            Self::StaticPod => "static_pod",
            Self::Unit(_) => "unit",
            Self::Embedded(_) => "embedded",
            Self::Unknown => "process",
        }
    }

    pub fn remedy(&self) -> String {
        match self {
            Self::DaemonSet => {
                "Take it off this node first, with kube_proxy_remove or the remove playbook".into()
            }
            Self::StaticPod => "Remove its manifest first (on RKE2, set disable-kube-proxy)".into(),
            Self::Unit(unit) => format!("Stop and disable it first, in {unit}"),
            Self::Embedded(program) => {
                format!("Turn it off in {program} first (k3s: disable-kube-proxy)")
            }
            Self::Unknown => "Stop it first".into(),
        }
    }
}

impl fmt::Display for Starter {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::DaemonSet => out.write_str("a DaemonSet's pod"),
            Self::StaticPod => out.write_str("a static pod"),
            Self::Unit(unit) => write!(out, "the systemd unit {unit}"),
            Self::Embedded(program) => write!(out, "embedded in {program}"),
            Self::Unknown => out.write_str("a plain process"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Starter;

    #[test]
    fn the_cgroup_tells_what_started_it() {
        for (cgroups, starter) in [
            (
                "0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod0b1e7c52_3a4d_4f6e_9a10_5c2d8e7f6a31.slice/cri-containerd-ab12.scope\n",
                Starter::DaemonSet,
            ),
            (
                "9:cpu:/kubepods/besteffort/pod0b1e7c52-3a4d-4f6e-9a10-5c2d8e7f6a31/ab12\n1:name=systemd:/system.slice/containerd.service\n",
                Starter::DaemonSet,
            ),
            (
                "0::/kubepods/burstable/pod5d41402abc4b2a76b9719d911017c592/ab12\n",
                Starter::StaticPod,
            ),
            (
                "0::/system.slice/kube-proxy.service\n",
                Starter::Unit("kube-proxy.service".into()),
            ),
            (
                "0::/user.slice/user-0.slice/session-4.scope\n",
                Starter::Unknown,
            ),
        ] {
            assert_eq!(Starter::of_cgroups(cgroups), starter, "{cgroups}");
        }
    }
}
