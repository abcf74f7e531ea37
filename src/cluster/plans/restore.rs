//! Putting kube-proxy back, from any point of a removal.

use anyhow::Result;
use serde_json::Value;

use super::{Plan, Pods, Request, labelled, names, those};
use crate::cluster::checks::{Check, some_of, version};
use crate::cluster::objects::kubeadm::{self, Proxy};
use crate::cluster::objects::rollout::{FINISHED, REMOVAL};
use crate::cluster::objects::scheduling::runs_on;
use crate::cluster::objects::{KUBE_PROXY, NODE, Object, backup, pod};
use crate::cluster::snapshot::Snapshot;

pub fn plan(cluster: &Snapshot, request: &Request, image: Option<&str>) -> Result<Plan> {
    let mut plan = Plan::default();
    let chosen = plan.chosen(cluster, request);
    plan.refuse_during_a_switch(cluster);
    let saved = cluster.backup()?;
    let is_deleted = cluster.daemon_set().is_none();
    let Some(found) = cluster.daemon_set().or(saved.get(&kubeadm::daemon_set())) else {
        plan.findings.refuse(
            Check::Backup,
            format!(
                "kube-proxy's DaemonSet is gone, and there is none in {}",
                backup::target()
            ),
            "Install it anew: kubeadm init phase addon kube-proxy --config YOUR_KUBEADM_CONFIG",
        );
        return Ok(plan);
    };
    if chosen.is_empty() && request.nodes.is_some() {
        plan.outcome = "where it was".into();
        return Ok(plan);
    }
    let mut daemon_set = found.clone();
    REMOVAL.unfence(&mut daemon_set);
    image.inspect(|image| set_image(&mut daemon_set, image));
    if request.checks("version") && (is_deleted || image.is_some()) {
        let image = daemon_set.text(&pod::image_pointer(&daemon_set));
        version::check_image(image, &cluster.version, &mut plan.findings);
    }
    let wanted = those(&chosen, |node| runs_on(&daemon_set, node));
    let up = plan.only_up(&wanted, "kube-proxy starts there when they return");

    let chosen_names = names(&chosen);
    let others = those(&cluster.all(NODE).collect::<Vec<_>>(), |node| {
        !chosen_names.contains(node.name())
    });
    let stay_off = those(&others, |node| match is_deleted {
        true => runs_on(&daemon_set, node),
        false => cluster.progress(REMOVAL, node).is_some(),
    });
    plan.pending = names(&stay_off);

    if is_deleted || stay_off.is_empty() {
        enable_in_kubeadm(&mut plan, cluster)?;
    }
    for target in kubeadm::supporting_objects() {
        if let Some(object) = saved.get(&target) {
            plan.create(cluster, target, object.clone());
        } else if is_deleted && cluster.get(&target).is_none() {
            let warning = format!("{target} is neither in the cluster nor in the backup");
            plan.findings.warn(warning);
        }
    }
    if is_deleted && !stay_off.is_empty() {
        let unmarked = those(&stay_off, |node| node.label(REMOVAL.key).is_none());
        plan.label(REMOVAL, &unmarked, Some(FINISHED));
        REMOVAL.fence(&mut daemon_set);
    }
    if let Some(image) = image.map(str::to_owned)
        && !is_deleted
        && found.text(&pod::image_pointer(found)) != image
    {
        plan.edit(kubeadm::daemon_set(), format!("image {image}"), move |it| {
            set_image(it, &image);
            Ok(())
        });
    }
    plan.create(cluster, kubeadm::daemon_set(), daemon_set);
    // The fence goes before the labels, so that the new pods start from the final template.
    if stay_off.is_empty() {
        plan.unfence(cluster, REMOVAL);
    }
    let freed = those(&labelled(cluster, REMOVAL), |node| {
        !plan.pending.contains(node.name())
    });
    plan.label(REMOVAL, &freed, None);
    if request.wait {
        plan.wait(KUBE_PROXY, &up, Pods::Ready);
    }
    plan.outcome = match stay_off.is_empty() {
        true => "in the cluster, with no node kept from it".into(),
        false => format!(
            "on {}; still off {}",
            some_of(chosen_names),
            some_of(&plan.pending)
        ),
    };
    Ok(plan)
}

/// Otherwise upgrades would leave the restored kube-proxy at its old version.
fn enable_in_kubeadm(plan: &mut Plan, cluster: &Snapshot) -> Result<()> {
    let settings = cluster.get(&kubeadm::settings());
    if settings.map(kubeadm::proxy).transpose()? == Some(Proxy::Disabled) {
        plan.edit(kubeadm::settings(), "no proxy.disabled", |it| {
            kubeadm::set_proxy_disabled(it, false)
        });
    }
    Ok(())
}

fn set_image(daemon_set: &mut Value, image: &str) {
    if let Some(field) = daemon_set.pointer_mut(&pod::image_pointer(daemon_set)) {
        *field = image.into();
    }
}
