//! Taking kube-proxy off some nodes, or out of the cluster.

use anyhow::Result;
use serde_json::Value;

use super::ipvs_guard::Guard;
use super::{Plan, Pods, Request, Step, labelled, names, those, unfinished};
use crate::ansible::Kept;
use crate::cluster::checks::{Check, dependents, owner, some_of};
use crate::cluster::objects::backup::{self, Backup};
use crate::cluster::objects::kubeadm::{self, AddonState};
use crate::cluster::objects::rollout::REMOVAL;
use crate::cluster::objects::{KUBE_PROXY, NODE, Node};
use crate::cluster::snapshot::Snapshot;
use crate::model::releases::{KUBEADM_DISABLES_PROXY, KUBEADM_HEEDS_DISABLED, minor_and_patch};
use crate::rollout::progress::{Event, Progress};

pub fn plan(cluster: &Snapshot, request: &Request) -> Result<Plan> {
    let mut plan = Plan::default();
    let chosen = plan.chosen(cluster, request);
    owner::check(cluster, None, &mut plan.findings);
    plan.refuse_during_a_switch(cluster);
    let mut ending = Plan::default();
    delete_objects(&mut ending, cluster, request)?;
    plan.later_permissions = ending.steps.iter().filter_map(Step::permission).collect();
    let touched = plan.later_permissions.iter().map(|it| it.1.clone());
    let touched = touched.filter(|it| it.kind != NODE);
    owner::check_objects(cluster, touched, None, &mut plan.findings);

    plan.pending = unfinished(cluster, REMOVAL);
    let concerned = match request.nodes {
        Some(_) => take_off(&mut plan, cluster, request, &chosen),
        None => {
            let pending = std::mem::take(&mut plan.pending);
            let running = those(&chosen, |node| pending.contains(node.name()));
            plan.only_up(&running, "kube-proxy ends there when they return");
            running
        }
    };
    plan.dependants = names(&concerned);
    plan.findings.warnings.append(&mut ending.findings.warnings);
    plan.kept = ending.kept;

    let ends = request.nodes.is_none() || request.finished && plan.pending.is_empty();
    if ends {
        plan.steps.append(&mut ending.steps);
        plan.outcome = "out of the cluster".into();
    } else if chosen.is_empty() && !plan.pending.is_empty() {
        plan.outcome = format!("not yet removed from {}", some_of(&plan.pending));
    } else if !plan.pending.is_empty() {
        plan.outcome += &format!("; not finished: {}", some_of(&plan.pending));
    }
    if request.backup && plan.changes_anything() {
        save_first(&mut plan, cluster)?;
    }
    Ok(plan)
}

/// Returns the nodes that are about to depend on the replacement.
fn take_off<'a>(
    plan: &mut Plan,
    cluster: &Snapshot,
    request: &Request,
    chosen: &[&'a Node],
) -> Vec<&'a Node> {
    let nodes = plan.only_up(chosen, "left as they are, for a later run");
    let new = those(&nodes, |node| {
        !cluster.progress(REMOVAL, node).is_away() && cluster.daemon_set().is_some()
    });
    if !new.is_empty() {
        plan.add_affinity(cluster, REMOVAL);
    }
    let is_away = |node: &&Node| cluster.progress(REMOVAL, node).is_away();
    if (!new.is_empty() || nodes.iter().any(is_away))
        && Guard::of_a_rollback(cluster) == Guard::Possible
    {
        plan.guard_ipvs(cluster);
    }
    plan.advance(cluster, REMOVAL, &new, Event::Remove);
    if request.wait {
        plan.wait(KUBE_PROXY, &nodes, Pods::Gone);
    }
    plan.outcome = match nodes.as_slice() {
        [] => "where it was".into(),
        _ => format!("off {}", some_of(names(&nodes))),
    };
    if !request.finished {
        return nodes;
    }
    plan.advance(cluster, REMOVAL, &nodes, Event::Verify);
    plan.pending = &plan.pending - &names(&nodes);
    new
}

/// The DaemonSet goes before what its pods need, and the labels, which keep it off, after it.
fn delete_objects(plan: &mut Plan, cluster: &Snapshot, request: &Request) -> Result<()> {
    let mut in_use = dependents::find(cluster);
    in_use.retain(|target, _| request.checks(Check::Dependents) && cluster.get(target).is_some());
    record_in_kubeadm(plan, cluster, in_use.contains_key(&kubeadm::config_map()))?;
    plan.delete(cluster, kubeadm::daemon_set());
    if request.wait {
        let hosts = cluster
            .pods_of(KUBE_PROXY)
            .filter_map(|it| cluster.node(it.node()?));
        plan.wait(KUBE_PROXY, &hosts.collect::<Vec<_>>(), Pods::Gone);
    }
    for target in kubeadm::supporting_objects().into_iter().rev() {
        // Once its owner has turned kube-proxy off, what it has left is no reason to refuse.
        let is_off = cluster.daemon_set().is_none() && request.checks(Check::Owner);
        let claim = cluster
            .get(&target)
            .filter(|_| is_off)
            .and_then(owner::claim_on);
        let users = in_use
            .get(&target)
            .map(|it| format!("used by {}", some_of(it)));
        match users.or(claim) {
            Some(reason) => plan.kept.push(Kept {
                object: target.to_string(),
                reason,
            }),
            None => plan.delete(cluster, target),
        }
    }
    // The nodes that this very call labels are among these too.
    let mut marked = labelled(cluster, REMOVAL);
    if cluster.daemon_set().is_some() {
        let named = request
            .nodes
            .iter()
            .flatten()
            .filter_map(|it| cluster.node(it));
        marked.extend(named);
        marked.sort_by_cached_key(|it| it.name());
        marked.dedup_by_key(|it| it.name());
    }
    for node in marked {
        plan.mark(REMOVAL, node, Progress::Untouched);
    }
    Ok(())
}

fn record_in_kubeadm(plan: &mut Plan, cluster: &Snapshot, keeps_config_map: bool) -> Result<()> {
    let Some(settings) = cluster.get(&kubeadm::settings()) else {
        return Ok(());
    };
    match kubeadm::addon_state(settings)? {
        AddonState::Disabled => {}
        AddonState::Enabled => plan.edit(kubeadm::settings(), "proxy.disabled: true", |it| {
            kubeadm::record(it, AddonState::Disabled)
        }),
        AddonState::Unrecordable(version) => plan.findings.warn(format!(
            "kubeadm-config is {version}, which cannot record that kube-proxy is gone, so an \
             upgrade to 1.32 or later puts it back. Run this again once the cluster is at 1.31."
        )),
    }
    let release = minor_and_patch(&cluster.version).unwrap_or((u32::MAX, 0));
    if release < KUBEADM_HEEDS_DISABLED {
        plan.findings.warn(
            "kubeadm 1.32.0 puts kube-proxy back whatever kubeadm-config says. \
             Upgrade with a later patch release, or with --skip-phases=addon/kube-proxy.",
        );
    }
    if release.0 < KUBEADM_DISABLES_PROXY && keeps_config_map {
        plan.findings.warn(
            "kube-proxy's ConfigMap stays, and kubeadm up to 1.31 takes that as the sign to \
             put kube-proxy back in an upgrade. Run this again after each upgrade.",
        );
    }
    Ok(())
}

fn save_first(plan: &mut Plan, cluster: &Snapshot) -> Result<()> {
    let live = Backup::of(|target| cluster.get(target).cloned());
    let saved = cluster.backup()?;
    if saved.updated_with(&live) != saved {
        let exists = cluster.get(&backup::target()).is_some();
        let change = move |found: Option<Value>| {
            Ok(Backup::read(found.as_ref())?
                .updated_with(&live)
                .stored_in(found))
        };
        let step = Step::Write {
            target: backup::target(),
            verb: if exists { "update" } else { "create" },
            what: Some("kube-proxy's objects".into()),
            change: Box::new(change),
        };
        plan.steps.insert(0, step);
    }
    Ok(())
}
