//! Putting kube-proxy back, from any point of a removal.

use anyhow::Result;
use serde_json::Value;

use super::ipvs_guard::Guard;
use super::{Names, Plan, Pods, Request, Step, labelled, names, those};
use crate::cluster::checks::{Check, Findings, config_source, some_of, version};
use crate::cluster::objects::backup::Backup;
use crate::cluster::objects::kubeadm::{self, AddonState};
use crate::cluster::objects::rollout::REMOVAL;
use crate::cluster::objects::scheduling::runs_on;
use crate::cluster::objects::{KUBE_PROXY, Node, Object, backup, gapless, mode_settings, pod_spec};
use crate::cluster::snapshot::Snapshot;
use crate::model::release;
use crate::ownership::Mode;
use crate::proxy_config::{Overrides, ProxyConfig};
use crate::rollout::gapless::Occasion;
use crate::rollout::progress::{Event, Progress};

/// What the operator wants in place of what was saved.
#[derive(Clone, Copy, Default)]
pub struct Choice<'a> {
    pub image: Option<&'a str>,
    pub mode: Option<Mode>,
    pub overrides: Option<&'a Overrides>,
}

/// The mode that comes back. A DaemonSet that still exists keeps its own: a new one in the
/// ConfigMap would restart its pods on all other nodes, with no check and no purge.
pub fn mode(cluster: &Snapshot, asked: Option<Mode>) -> Result<Option<Mode>> {
    let own = cluster.proxy_config()?.map(|it| cluster.mode_of(&it));
    Ok(own.map(|own| {
        asked
            .filter(|_| cluster.daemon_set().is_none())
            .unwrap_or(own)
    }))
}

pub fn plan(
    cluster: &Snapshot,
    request: &Request,
    choice: &Choice,
    to_verify: Names,
) -> Result<Plan> {
    let mut plan = Plan::verifying(to_verify);
    plan.ends_an_outage = true;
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
            "Install it anew: kubeadm init phase addon kube-proxy --config YOUR_KUBEADM_CONFIG. \
             Then run this again, so that kubeadm's upgrades include it",
        );
        return Ok(plan);
    };
    if chosen.is_empty() && request.nodes.is_some() {
        plan.outcome = "where it was".into();
        return Ok(plan);
    }
    let mut daemon_set = found.clone();
    REMOVAL.remove_affinity(&mut daemon_set);
    if let Some(image) = choice.image {
        set_image(&mut daemon_set, image);
    } else if is_deleted {
        follow_upgrade(&mut plan, cluster, &mut daemon_set);
    }
    let image = daemon_set.text(&pod_spec::image_pointer(&daemon_set));
    if request.checks(Check::Version) && (is_deleted || choice.image.is_some()) {
        version::check_image(image, &cluster.version, &mut plan.findings);
    }
    let wanted = those(&chosen, |node| runs_on(&daemon_set, node));
    let up = plan.only_up(&wanted, "kube-proxy starts there when they return");

    let chosen_names = names(&chosen);
    let others = those(&cluster.nodes().collect::<Vec<_>>(), |node| {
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
    write_config(&mut plan, cluster, &saved, choice, &daemon_set, &wanted)?;
    let written: Vec<_> = plan.steps.iter().filter_map(Step::permission).collect();
    for target in kubeadm::supporting_objects() {
        if written.iter().any(|it| it.1 == target) {
            continue;
        }
        if let Some(object) = saved.get(&target) {
            plan.create(cluster, target, object.clone());
        } else if is_deleted && cluster.get(&target).is_none() {
            let warning = format!("{target} is neither in the cluster nor in the backup");
            plan.findings.warn(warning);
        }
    }
    let starts_pods =
        (up.iter()).any(|node| is_deleted || cluster.progress(REMOVAL, node).is_away());
    let new_mode = mode(cluster, choice.mode)
        .unwrap_or_default()
        .filter(|_| starts_pods);
    let guard = Guard::of(cluster, &daemon_set, new_mode);
    guard.check(Occasion::Restore, &mut plan.findings);
    let is_guarded = guard == Guard::Possible;
    if is_guarded {
        plan.guard_ipvs(cluster);
        gapless::hide_modprobe(&mut daemon_set);
    }
    if is_deleted && (is_guarded || !stay_off.is_empty()) {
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
    if let Some(image) = choice.image.map(str::to_owned)
        && !is_deleted
        && found.text(&pod_spec::image_pointer(found)) != image
    {
        plan.edit(
            kubeadm::daemon_set(),
            format!("image {image}"),
            move |live| {
                set_image(live, &image);
                Ok(())
            },
        );
    }
    let is_nowhere = wanted.is_empty() && !chosen.is_empty();
    if is_nowhere {
        let line = format!(
            "{} selects none of {}, so no kube-proxy starts there. Look at its nodeSelector ({}), \
             its node affinity and its tolerations",
            kubeadm::daemon_set(),
            some_of(&chosen_names),
            some_of(
                pod_spec::template(&daemon_set)
                    .entries("/nodeSelector")
                    .map(|(key, value)| format!("{key}={}", value.text("")))
            ),
        );
        match cluster.nodes().any(|node| runs_on(&daemon_set, node)) {
            true => plan.findings.warn(line),
            false => plan.leave_unmet(line),
        }
    }
    plan.create(cluster, kubeadm::daemon_set(), daemon_set);
    let freed = those(&labelled(cluster, REMOVAL), |node| {
        chosen_names.contains(node.name())
    });
    let is_edited = cluster
        .daemon_set()
        .is_some_and(|it| REMOVAL.has_edited(it));
    let ends_the_rollout = stay_off.is_empty() && (is_edited || is_guarded);
    let hides = is_guarded || cluster.daemon_set().is_some_and(gapless::is_in);
    // Without our node affinity the labels no longer show a half-done node, so a caller that verifies
    // marks them first. For any other our node affinity goes first, and the pods start from the final template,
    // unless they need what ours hides.
    let pods_go_first = hides || !plan.to_verify.is_empty();
    if ends_the_rollout && !pods_go_first {
        plan.remove_affinity(REMOVAL);
    }
    plan.advance(cluster, REMOVAL, &freed, Event::Return);
    plan.clear_void_labels(cluster, REMOVAL);
    if request.wait || is_guarded && ends_the_rollout {
        plan.wait(KUBE_PROXY, &up, Pods::Ready);
    }
    if ends_the_rollout && pods_go_first {
        if hides {
            plan.restore_the_template();
        }
        plan.remove_affinity(REMOVAL);
    }
    plan.outcome = match stay_off.is_empty() {
        _ if is_nowhere => format!(
            "in the cluster, but its DaemonSet selects none of {}",
            some_of(chosen_names)
        ),
        true => "restored on all of its nodes".into(),
        false => format!(
            "on {}; still off {}",
            some_of(chosen_names),
            some_of(&plan.pending)
        ),
    };
    Ok(plan)
}

/// The cluster's upgrades have left the saved image behind. kubeadm would have changed only its tag.
fn follow_upgrade(plan: &mut Plan, cluster: &Snapshot, daemon_set: &mut Value) {
    let saved = daemon_set
        .text(&pod_spec::image_pointer(daemon_set))
        .to_owned();
    let releases = pod_spec::image_release(&saved).zip(release(&cluster.version));
    let without_digest = saved.split('@').next().unwrap_or_default();
    if let Some((repository, _)) = without_digest.rsplit_once(':')
        && releases.is_some_and(|(saved, now)| saved != now)
    {
        // What follows a plus sign names a vendor's build, and no tag may hold one.
        let tag = cluster.version.split('+').next().unwrap_or_default();
        let image = format!("{repository}:{tag}");
        plan.findings.warn(format!(
            "the saved image is {saved}, and the cluster is now at {tag}, so kube-proxy comes back \
             as {image}. For another, set image (unproxy_image in the role)"
        ));
        set_image(daemon_set, &image);
    }
}

/// Into the ConfigMap, which may have stayed for another workload.
fn write_config(
    plan: &mut Plan,
    cluster: &Snapshot,
    saved: &Backup,
    choice: &Choice,
    daemon_set: &Value,
    nodes: &[&Node],
) -> Result<()> {
    let (target, overrides) = (
        kubeadm::config_map(),
        choice.overrides.cloned().unwrap_or_default(),
    );
    let config_map = cluster.get(&target).or(saved.get(&target));
    let Some(config_map) = config_map.filter(|_| choice.mode.is_some() || !overrides.is_empty())
    else {
        return Ok(());
    };
    let config = ProxyConfig::in_config_map(config_map)?;
    let own = cluster.mode_of(&config);
    let asked = choice.mode.unwrap_or(own);
    if own == asked && overrides.are_in(&config) {
        return Ok(());
    } else if cluster.daemon_set().is_some() {
        plan.leave_unmet(format!(
            "kube-proxy's DaemonSet is still there, so it comes back in {own} mode and with its own \
             settings. For another mode or other settings, run switch_mode afterwards"
        ));
        return Ok(());
    }
    let (minor, findings) = (cluster.minor_of(Some(daemon_set)), &mut plan.findings);
    if mode_settings::refuse_overrides(overrides.problems(&config, minor), findings) {
        return Ok(());
    }
    let merged = config.clone().with(&overrides)?;
    let image = daemon_set.text(&pod_spec::image_pointer(daemon_set));
    version::check_mode(asked, image, &merged, nodes, findings);
    // A restore ends an outage, so settings that conflict do not stop it.
    let mut noted = Findings::default();
    let carried = mode_settings::carry(&merged, own, asked, &overrides, &mut noted);
    let conflicts = noted.refusals.into_iter().map(|it| it.problem);
    conflicts
        .chain(noted.warnings)
        .for_each(|it| findings.warn(it));
    config_source::check(cluster, daemon_set, findings);
    let what = mode_settings::describe(asked, &carried, &overrides);
    let write = move |found: &mut Value| mode_settings::write(found, asked, &carried, &overrides);
    let mut written = config_map.clone();
    write(&mut written)?;
    mode_settings::check_values(
        &config,
        &ProxyConfig::in_config_map(&written)?,
        minor,
        findings,
    );
    if cluster.get(&target).is_some() {
        plan.edit(target, what, write);
    } else {
        plan.create_as(cluster, target, written, Some(what));
    }
    Ok(())
}

/// A batch's rollback. It needs only the live DaemonSet, and none of the checks.
pub fn roll_back(cluster: &Snapshot, nodes: &[&Node]) -> Plan {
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
    if settings.map(kubeadm::addon_state).transpose()? == Some(AddonState::Disabled) {
        plan.edit(kubeadm::settings(), "no proxy.disabled", |it| {
            kubeadm::record(it, AddonState::Enabled)
        });
    }
    Ok(())
}

fn set_image(daemon_set: &mut Value, image: &str) {
    if let Some(field) = daemon_set.pointer_mut(&pod_spec::image_pointer(daemon_set)) {
        *field = image.into();
    }
}
