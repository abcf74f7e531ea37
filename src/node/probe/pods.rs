//! Finding a pod of this node to probe from, with no help from its container runtime.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;

use anyhow::{Result, anyhow};

use crate::kernel::namespace::{self, Namespace};
use crate::kernel::nat;
use crate::kernel::process::Process;
use crate::model::Family;
use crate::network_plugins::REPLACEMENTS;
use crate::rollout::probe::{Origin, Pod, Probe};

pub struct LivePod {
    pub identity: Pod,
    pub namespace: Namespace,
}

impl LivePod {
    /// Probes of another origin need nothing of the pod.
    pub fn can_try(&self, probe: &Probe) -> bool {
        probe.origin != Origin::Pod || self.has(Family::of(probe.target.address.ip()))
    }

    /// An ending pod loses its device, though we still hold its namespace.
    pub fn is_alive(&self) -> bool {
        let addresses = self.namespace.addresses();
        addresses.is_ok_and(|it| it == self.identity.addresses)
    }

    fn has(&self, family: Family) -> bool {
        let mut addresses = self.identity.addresses.iter();
        addresses.any(|it| Family::of(*it) == family)
    }
}

/// `earlier` alone if it still runs. Otherwise up to `most`, the best first: those with the families
/// of the probes, and of those the oldest, which are the least likely to end soon. The error says why
/// there is none.
pub fn find(probes: &[Probe], earlier: Option<&Pod>, most: usize) -> Result<Vec<LivePod>> {
    let from_pod = probes.iter().filter(|it| it.origin == Origin::Pod);
    let families: BTreeSet<_> = from_pod
        .map(|it| Family::of(it.target.address.ip()))
        .collect();
    let lacks = |pod: &LivePod| families.iter().filter(|it| !pod.has(**it)).count();

    let mut namespaces = namespace::others()?;
    namespaces.sort_by_key(|(inode, _)| earlier.is_none_or(|it| it.namespace != *inode));
    let (mut found, mut reason) = (Vec::new(), anyhow!("none runs on this node"));
    for (inode, pids) in namespaces {
        match inspect(inode, &pids) {
            Ok(Some(pod)) if earlier == Some(&pod.identity) => return Ok(vec![pod]),
            Ok(Some(pod)) => found.push(pod),
            Ok(None) => {}
            Err(error) => reason = error.context("none on this node can be used"),
        }
        found.sort_by_key(lacks);
        found.truncate(most);
        if found.len() == most && found.iter().all(|it| lacks(it) == 0) {
            break;
        }
    }
    if found.is_empty() {
        Err(reason)
    } else {
        Ok(found)
    }
}

/// Of every pod that runs here. One that ends meanwhile is left out.
pub fn addresses() -> Result<BTreeSet<IpAddr>> {
    let others = namespace::others()?.into_iter();
    let pods = others.filter_map(|(inode, pids)| namespace_of_pod(inode, &pids));
    let here = pods.filter(|it| it.is_attached_here().unwrap_or(false));
    Ok(here.flat_map(|it| it.addresses()).flatten().collect())
}

fn namespace_of_pod(inode: u64, pids: &[u32]) -> Option<Namespace> {
    let mut in_pod = pids.iter().filter(|pid| is_in_pod(**pid));
    in_pod.find_map(|pid| Namespace::of(*pid).filter(|found| found.inode == inode))
}

/// `None` for a namespace that is no pod of this node.
fn inspect(inode: u64, pids: &[u32]) -> Result<Option<LivePod>> {
    let is_a_helper = pids.iter().any(|pid| is_a_plugins_helper(*pid));
    let Some(namespace) = namespace_of_pod(inode, pids).filter(|_| !is_a_helper) else {
        return Ok(None);
    };
    // Not so the containers that a pod runs inside itself, or the pods of a node that is a container.
    if !namespace.is_attached_here()? {
        return Ok(None);
    }
    let addresses = namespace.addresses()?;
    if addresses.is_empty() {
        return Ok(None);
    }
    // A mesh's proxy accepts any connection, wherever it was meant to go.
    if !namespace
        .enter(|| nat::translations(nat::EVERYWHERE))?
        .is_empty()
    {
        return Err(anyhow!("it has nat rules of its own, as in a service mesh"));
    }
    let identity = Pod {
        namespace: inode,
        addresses,
    };
    Ok(Some(LivePod {
        identity,
        namespace,
    }))
}

/// Its namespace looks like a pod's, and ends whenever the plugin's agent restarts.
fn is_a_plugins_helper(pid: u32) -> bool {
    let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    let mut helpers = REPLACEMENTS.iter().filter_map(|it| it.false_pod);
    helpers.any(|it| program.ends_with(it))
}

/// kubelet puts each pod in a cgroup under `kubepods`, and gives each container this variable, whatever
/// its cgroups look like. Where the node is itself in a pod, its own processes inherit both, but those
/// share our process ids.
fn is_in_pod(pid: u32) -> bool {
    let process = Process {
        pid,
        name: String::new(),
    };
    let process_ids = |of: &str| fs::read_link(format!("/proc/{of}/ns/pid")).ok();
    (process.cgroups().contains("kubepods")
        || process.variable("KUBERNETES_SERVICE_HOST").is_some())
        && process_ids(&pid.to_string()) != process_ids("self")
}
