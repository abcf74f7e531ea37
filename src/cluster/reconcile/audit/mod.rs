//! What `audit` learns from the API server.

mod obstacles;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::identify::{Identity, NOT_THEIR_CLUSTER, Nodes, cluster_info};
use super::{half_done, inventory};
use crate::cluster::checks::replacement::calico::backend;
use crate::cluster::checks::{Findings, hazards, replacement};
use crate::cluster::fetch::Scope;
use crate::cluster::locking::{self, Lock};
use crate::cluster::objects::kubeadm;
use crate::cluster::objects::lease::Claim;
use crate::cluster::objects::rollout::{self, REMOVAL};
use crate::cluster::plans::Names;
use crate::cluster::plans::switch::under_way;
use crate::cluster::preflight;
use crate::cluster::server::Server;
use crate::cluster::snapshot::Snapshot;
use crate::network_plugins::felix::Backend;
use crate::ownership::Mode;
use crate::proxy_config::ProxyConfig;
use crate::rollout::kubespray::Inventory;
use crate::rollout::machine::Machine;
use crate::rollout::messages::{self, SAME_SETTINGS};
use crate::rollout::operation::Operation;
use crate::rollout::run::ClusterInfo;
use crate::rollout::some_of;
use obstacles::Audited;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    /// By their names in the inventory.
    hosts: BTreeMap<String, AuditedHost>,
    /// Another host may talk to another API server.
    may_retry: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AuditedHost {
    node: String,
    machine: Machine,
    inventory: Inventory,
    /// The value of `unproxy_kubespray`.
    is_kubesprays: Option<bool>,
    restarts_agents: bool,
    moves_felix: bool,
}

#[derive(Serialize)]
pub struct Reply {
    cluster: ClusterInfo,
    heading: Vec<String>,
    /// That of kube-proxy's DaemonSet, if there is one.
    mode: Option<Mode>,
    /// All that the cluster has against each change, in the order in which to see to it.
    checks: BTreeMap<&'static str, Findings>,
    /// The Nodes that are none of the hosts.
    other_nodes: Names,
    /// As `kube_proxy_info` has them for a node: by `remove`, or by the new mode.
    hazards: BTreeMap<&'static str, Findings>,
    /// By host: what `kube_proxy_info` cannot learn there.
    info_options: BTreeMap<String, Value>,
    /// By host: why it is not the Node of its name.
    mismatches: BTreeMap<String, String>,
    unfinished: Vec<String>,
    /// Between Kubespray's inventory and the cluster.
    disagreements: BTreeSet<String>,
}

pub fn audit(server: &dyn Server, call: Call) -> Result<Reply> {
    let cluster = server.snapshot(&Scope::Cluster, preflight::needs(Operation::Remove))?;
    let pod_cidrs = cluster.get(&kubeadm::settings()).map(kubeadm::pod_cidrs);
    let (mut info_options, mut mismatches) = (BTreeMap::new(), BTreeMap::new());
    let (nodes, mut proved) = (Nodes::of(&cluster), Vec::new());
    let shows_kubespray = (cluster.get(&kubeadm::settings())).is_some_and(kubeadm::is_kubesprays);
    let felixes = backend::read(&cluster);
    for (name, host) in &call.hosts {
        match nodes.identify(name, &host.node.trim().to_lowercase(), &host.machine) {
            Identity::Proved(node) => {
                let felix = felixes.get(node.name());
                let options = json!({
                    "felix_moves": felix.is_some_and(|it| it.moves(Backend::Nftables, host.moves_felix)),
                    "node_addresses": node.primary_addresses(),
                    "kubelet_version": node.info().kubelet_version,
                    "pod_cidrs": pod_cidrs,
                });
                info_options.insert(name.clone(), options);
                let seems_so = shows_kubespray || host.inventory.shows_kubespray();
                let is_kubesprays = host.is_kubesprays.unwrap_or(seems_so);
                proved.push((node, host, is_kubesprays.then_some(&host.inventory)));
            }
            Identity::Mismatch(refusal) => {
                drop(mismatches.insert(name.clone(), refusal.to_string()))
            }
            Identity::NoNode => {}
        }
    }
    // A host that was reset has no Node, and that alone says nothing against the cluster.
    let is_doubted = !mismatches.is_empty() || call.may_retry && !call.hosts.is_empty();
    ensure!(!info_options.is_empty() || !is_doubted, NOT_THEIR_CLUSTER);
    let mut plugins = replacement::traits(&cluster, &Vec::from_iter(proved.iter().map(|it| it.0)));
    let audited = proved.into_iter().map(|(node, host, inventory)| Audited {
        node,
        inventory,
        plugin: plugins.remove(node.name()).unwrap_or_default(),
        restarts_agents: host.restarts_agents,
        felix: felixes.get(node.name()),
        moves_felix: host.moves_felix,
    });
    let audited = Vec::from_iter(audited);
    let of_kubespray = audited
        .iter()
        .filter_map(|it| Some((it.inventory?, &it.plugin)));
    let info = ClusterInfo {
        release: cluster.version.clone(),
        nodes: cluster.nodes().count(),
        ..cluster_info(server)?
    };
    Ok(Reply {
        heading: messages::cluster(&info),
        cluster: info,
        mode: cluster.config_in_force().map(|it| cluster.mode_of(&it)),
        checks: obstacles::by_change(&cluster, &audited),
        other_nodes: obstacles::other_nodes(&cluster, &audited),
        disagreements: inventory::disagreements(&cluster, of_kubespray),
        hazards: all_hazards(&cluster),
        unfinished: unfinished_rollout(server, &cluster)?,
        info_options,
        mismatches,
    })
}

fn all_hazards(cluster: &Snapshot) -> BTreeMap<&'static str, Findings> {
    let mut changes = vec![("remove", None)];
    if let Ok(Some(config)) = cluster.proxy_config() {
        let modes = [Mode::Iptables, Mode::Ipvs, Mode::Nftables].into_iter();
        let others = modes.filter(|it| *it != cluster.mode_of(&config));
        changes.extend(others.map(|it| (it.name(), Some(config.clone().with_mode(it)))));
    }
    let find = |(name, wanted): (_, Option<ProxyConfig>)| {
        let mut findings = Findings::default();
        hazards::check(cluster, wanted.as_ref(), &mut findings);
        (name, findings)
    };
    changes.retain(|_| cluster.daemon_set().is_some());
    changes.into_iter().map(find).collect()
}

/// Who has the Lease, which nodes are half done, and the next command. Empty if nothing is under way.
pub fn unfinished_rollout(server: &dyn Server, cluster: &Snapshot) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    if let Lock::Denied(denial) = locking::look(server, &Claim::default())? {
        lines.push(format!("[lock] {denial}."));
    }
    let half_done = half_done(cluster);
    if !half_done.is_empty() {
        lines.push(format!(
            "Changed and not verified: {}.",
            some_of(&half_done)
        ));
    }
    let mode_in = |target| {
        let config = ProxyConfig::in_config_map(cluster.get(&target)?).ok()?;
        Some(cluster.mode_of(&config))
    };
    let is_removing = cluster.daemon_set().map(|it| REMOVAL.has_edited(it));
    let modes = mode_in(rollout::interim_config_map()).zip(mode_in(kubeadm::config_map()));
    let has_overrides = matches!(under_way(cluster), Ok(Some(it)) if !it.overrides.is_empty());
    let next = match (modes, is_removing) {
        (Some((new, old)), _) => {
            let back = (new != old).then(|| format!(", or unproxy_mode={old} to undo it"));
            let back = back.unwrap_or_default();
            let same = if has_overrides { SAME_SETTINGS } else { "" };
            format!("switch_mode -e unproxy_mode={new}{same} to finish the switch{back}")
        }
        (_, Some(true)) => {
            "remove to finish the removal, or unproxy.kube.restore to undo it".into()
        }
        _ if half_done.is_empty() => return Ok(lines),
        (_, Some(false)) => "restore to verify kube-proxy there".into(),
        (_, None)
            if cluster
                .nodes()
                .any(|it| cluster.progress(rollout::SWITCH, it).is_cut_off()) =>
        {
            "switch_mode with the new mode to finish the switch, or with the old one to undo it"
                .into()
        }
        (_, None) => "remove to verify those nodes, or unproxy.kube.restore".into(),
    };
    lines.push(format!("Next: ansible-playbook unproxy.kube.{next}."));
    Ok(lines)
}
