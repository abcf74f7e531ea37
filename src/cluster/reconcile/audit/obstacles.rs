//! What the cluster has against a removal, and against a switch to each mode.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::cluster::checks::replacement::calico::backend::{self, Choice, Felix};
use crate::cluster::checks::{Check, Findings, hazards, owner, replacement};
use crate::cluster::objects::Node;
use crate::cluster::plans::switch::Switch;
use crate::cluster::plans::{self, Names, Request};
use crate::cluster::preflight::{self, Dependants};
use crate::cluster::snapshot::Snapshot;
use crate::network_plugins::felix::{Backend, Place};
use crate::ownership::Mode;
use crate::rollout::gapless;
use crate::rollout::kubespray::{Inventory, Lacking};
use crate::rollout::plugin::Traits;

/// A host, as the Node that it has proved to be.
pub struct Audited<'a> {
    pub node: &'a Node,
    /// Where Kubespray manages it.
    pub inventory: Option<&'a Inventory>,
    pub plugin: Traits,
    pub restarts_agents: bool,
    pub felix: Option<&'a Felix>,
    pub moves_felix: bool,
}

/// By `remove`, or by the new mode. The refusals are in the order in which to see to them.
pub fn by_change(cluster: &Snapshot, hosts: &[Audited]) -> BTreeMap<&'static str, Findings> {
    let modes = [Mode::Iptables, Mode::Ipvs, Mode::Nftables];
    let switches = modes.map(|it| (it.name(), of_switch(cluster, hosts, it)));
    let all = [("remove", of_removal(cluster, hosts))].into_iter();
    let in_order = |(change, found): (_, Result<Findings>)| {
        let mut findings = found.unwrap_or_else(|error| {
            let mut findings = Findings::default();
            findings.refuse(Check::Rollout, format!("{error:#}"), "Fix that first");
            findings
        });
        findings.refusals.sort_by_key(|it| rank(it.check));
        (change, findings)
    };
    all.chain(switches).map(in_order).collect()
}

/// The Linux Nodes that are none of the hosts.
pub fn other_nodes(cluster: &Snapshot, hosts: &[Audited]) -> Names {
    let is_linux = |node: &&Node| {
        node.label("kubernetes.io/os")
            .is_none_or(|os| os == "linux")
    };
    let all = plans::names(&Vec::from_iter(cluster.nodes().filter(is_linux)));
    &all - &plans::names(&Vec::from_iter(hosts.iter().map(|it| it.node)))
}

/// First comes what may change all the other answers, such as an upgrade.
fn rank(check: Check) -> u8 {
    match check {
        Check::Rollout | Check::Owner => 0,
        Check::Version => 1,
        _ => 2,
    }
}

fn whole_cluster() -> Request<'static> {
    Request {
        nodes: None,
        finished: true,
        skip_checks: Vec::new(),
        wait: true,
        within: None,
        backup: true,
    }
}

fn of_removal(cluster: &Snapshot, hosts: &[Audited]) -> Result<Findings> {
    let those = |restarts| {
        let found = hosts.iter().filter(|it| it.restarts_agents == restarts);
        Vec::from_iter(found.map(|it| it.node))
    };
    let dependants = Dependants {
        on_present_agents: those(false),
        on_restarted_agents: those(true),
        may_roll_back: true,
    };
    let mut plan = plans::remove::plan(cluster, &whole_cluster())?;
    // These must hold before the replacement is turned on: Calico's eBPF breaks beside IPVS mode.
    hazards::check(cluster, None, &mut plan.findings);
    let nodes = Vec::from_iter(hosts.iter().map(|it| it.node));
    replacement::check_rollback(cluster, &nodes, &mut plan.findings);
    preflight::removal(cluster, &dependants, &[], &mut plan);
    let mut lacking = Lacking::default();
    for host in hosts {
        if let Some(inventory) = host.inventory {
            inventory.check_removal(&host.plugin, &mut lacking);
        }
    }
    plan.findings.extend(lacking.findings);
    Ok(plan.findings)
}

fn of_switch(cluster: &Snapshot, hosts: &[Audited], mode: Mode) -> Result<Findings> {
    if cluster.daemon_set().is_none() {
        // A kube-proxy that is a systemd unit has no objects, and that is no obstacle.
        let mut findings = Findings::default();
        owner::check(cluster, Some(mode), &mut findings);
        return Ok(findings);
    }
    let mut plan = plans::switch::plan(cluster, &whole_cluster(), mode)?;
    if let Some(switch) = Switch::to(mode, cluster, &mut Findings::default())? {
        preflight::switch(cluster, &switch, &mut plan);
        match gapless::next_mode(switch.own_mode, None, mode, cluster.proxy_minor()) {
            first if first == mode => switch.check_gap(&mut plan.findings),
            first => {
                switch.check_hiding(switch.own_mode, mode, &mut plan.findings);
                let note = format!("on this release the switch goes by way of {first} mode");
                plan.findings.warn(note);
            }
        }
    }
    let mut lacking = Lacking::default();
    let (own, to) = (
        cluster.proxy_config()?.map(|it| cluster.mode_of(&it)),
        Backend::of(Some(mode)),
    );
    let concerns_felix = [own, Some(mode)].contains(&Some(Mode::Nftables));
    let mut appends = false;
    for host in hosts {
        let moving = host
            .felix
            .filter(|it| concerns_felix && it.moves(to, host.moves_felix));
        appends |= moving.is_some_and(|it| it.signs.is_none());
        let Some(inventory) = host.inventory else {
            continue;
        };
        inventory.check_switch(mode, &mut lacking);
        if let Some(Choice::Fixed {
            place: Ok(Place::Variable { .. }),
            ..
        }) = moving.map(|it| &it.choice)
        {
            inventory.check_felix(to, &mut lacking);
        }
    }
    if appends {
        backend::refuse_appended_rules(&mut plan.findings);
    }
    plan.findings.extend(lacking.findings);
    Ok(plan.findings)
}
