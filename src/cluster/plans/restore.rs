//! Putting kube-proxy back, from any point of a removal.

use anyhow::Result;
use serde_json::Value;

use super::{Names, Plan, Pods, Request, labelled, names, those};
use crate::cluster::checks::{Check, some_of, version};
use crate::cluster::objects::backup::Backup;
use crate::cluster::objects::kubeadm::{self, Proxy};
use crate::cluster::objects::rollout::REMOVAL;
use crate::cluster::objects::scheduling::runs_on;
use crate::cluster::objects::{KUBE_PROXY, NODE, Object, backup, pod};
use crate::cluster::snapshot::Snapshot;
use crate::rollout::progress::{Event, Progress};

pub fn plan(
    cluster: &Snapshot,
    request: &Request,
    image: Option<&str>,
    to_verify: Names,
) -> Result<Plan> {
    let mut plan = Plan::verifying(to_verify);
    let chosen = plan.chosen(cluster, request);
    plan.refuse_during_a_switch(cluster);
    // A damaged backup stops only what cannot be done without it.
    let saved = match kubeadm::addon().all(|it| cluster.get(&it).is_some()) {
        true => Backup::default(),
        false => cluster.backup()?,
    };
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
    REMOVAL.remove_affinity(&mut daemon_set);
    image.inspect(|image| set_image(&mut daemon_set, image));
    if request.checks(Check::Version) && (is_deleted || image.is_some()) {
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
        false => cluster.progress(REMOVAL, node).is_away(),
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
        for node in those(&stay_off, |node| node.label(REMOVAL.key).is_none()) {
            let is_sound = !cluster.progress(REMOVAL, node).is_half_done();
            plan.mark(
                REMOVAL,
                node,
                if is_sound {
                    Progress::Finished
                } else {
                    Progress::Started
                },
            );
        }
        REMOVAL.add_affinity(&mut daemon_set);
    }
    for node in those(&wanted, |node| {
        is_deleted && plan.to_verify.contains(node.name())
    }) {
        plan.mark(REMOVAL, node, Progress::Unverified);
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
    let freed = those(&labelled(cluster, REMOVAL), |node| {
        chosen_names.contains(node.name())
    });
    let ends_the_rollout = stay_off.is_empty()
        && cluster
            .daemon_set()
            .is_some_and(|it| REMOVAL.has_affinity(it));
    // Without our node affinity the labels no longer show a half-done node, so a caller that verifies
    // marks them first. For any other our node affinity goes first, and the pods start from the final template.
    if ends_the_rollout && plan.to_verify.is_empty() {
        plan.remove_affinity(REMOVAL);
    }
    plan.advance(cluster, REMOVAL, &freed, Event::Return);
    plan.clear_void_labels(cluster, REMOVAL);
    if request.wait {
        plan.wait(KUBE_PROXY, &up, Pods::Ready);
    }
    if ends_the_rollout && !plan.to_verify.is_empty() {
        plan.remove_affinity(REMOVAL);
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

/// A batch's rollback. It needs only the live DaemonSet, and none of the checks.
pub fn roll_back(cluster: &Snapshot, nodes: &[&Value]) -> Plan {
    let mut plan = Plan::verifying(names(nodes));
    if let Some(mut daemon_set) = cluster.daemon_set().cloned() {
        REMOVAL.remove_affinity(&mut daemon_set);
        plan.advance(cluster, REMOVAL, nodes, Event::Return);
        plan.wait(
            KUBE_PROXY,
            &those(nodes, |it| runs_on(&daemon_set, it)),
            Pods::Ready,
        );
    }
    plan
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
