//! Changing kube-proxy's mode or settings on some nodes while the others keep theirs.
//!
//! A temporary DaemonSet and ConfigMap run the new mode on the labelled nodes. That ConfigMap is
//! made first and deleted last: while it exists, a switch to its mode is under way.

mod phase;

use anyhow::Result;
use serde_json::Value;

use super::{Names, Plan, Pods, Request, Step, labelled, names, those, unfinished};
use crate::cluster::checks::{Check, Findings, owner, some_of, version};
use crate::cluster::objects::mode_settings::{self, Carried};
use crate::cluster::objects::rollout::{self, INTERIM, SWITCH};
use crate::cluster::objects::scheduling::runs_on;
use crate::cluster::objects::{KUBE_PROXY, Node, Object, gapless, kubeadm, pod_spec};
use crate::cluster::snapshot::Snapshot;
use crate::ownership::Mode;
use crate::proxy_config::{Overrides, ProxyConfig};
use crate::rollout::batches;
use crate::rollout::progress::{Event, Progress};
use phase::OVERRIDES_KEY;
pub use phase::{Goal, Phase, under_way};

pub struct Switch<'a> {
    cluster: &'a Snapshot,
    pub phase: Phase,
    /// The mode of kubeadm's DaemonSet.
    pub own_mode: Mode,
    /// The mode of the temporary one.
    pub interim_mode: Mode,
    /// kubeadm's DaemonSet, without our edits.
    daemon_set: Value,
    config_map: &'a Value,
    /// What the temporary one has beside its mode: from the old mode's section, and as asked for.
    carried: Vec<Carried>,
    overrides: Overrides,
    /// kubeadm's config with the overrides.
    merged: ProxyConfig,
    wanted: ProxyConfig,
}

/// How a batch's pods are exchanged.
#[derive(Clone, Copy)]
pub struct Exchange {
    /// Whether the new pods leave the other mode's rules for a purge to remove. `None` keeps what
    /// the rollout has.
    pub gapless: Option<bool>,
    /// Until the new pods are Ready.
    pub wait: bool,
}

impl From<&Request<'_>> for Exchange {
    fn from(request: &Request) -> Self {
        let (gapless, wait) = (None, request.wait);
        Self { gapless, wait }
    }
}

/// The whole of one call of `kube_proxy_switch`.
pub fn plan(cluster: &Snapshot, request: &Request, goal: impl Into<Goal>) -> Result<Plan> {
    let (mut plan, goal) = (Plan::default(), goal.into());
    let (mode, chosen) = (goal.mode, plan.chosen(cluster, request));
    if request.checks(Check::Owner) {
        owner::check(cluster, Some(mode), &mut plan.findings);
        owner::check_objects(
            cluster,
            [kubeadm::config_map()],
            Some(mode),
            &mut plan.findings,
        );
    }
    let mut refusals = plan.findings.refusals.iter();
    let has_an_owner = refusals.any(|it| it.check == Check::Owner);
    let Some(switch) = Switch::to(goal, cluster, &mut plan.findings)? else {
        // Another owner's objects are not laid out like kubeadm's, and its remedy is the one to follow.
        let refusals = &mut plan.findings.refusals;
        refusals.retain(|it| !has_an_owner || it.check != Check::Rollout);
        return Ok(plan);
    };
    let chosen = those(&chosen, |node| switch.concerns(node));
    let nodes = plan.only_up(&chosen, "left as they are, for a later run");
    match switch.phase {
        Phase::Forward => switch.go_on(&mut plan, &nodes, request)?,
        Phase::HandOver => switch.end(&mut plan, request),
        Phase::Back => switch.go_back(&mut plan, &nodes, request),
    }
    let goal = match switch.phase == Phase::Back || switch.overrides.is_empty() {
        true => format!("in {mode} mode"),
        false => format!("in {mode} mode with the new settings"),
    };
    let pending = some_of(&plan.pending);
    plan.outcome = match plan.pending.is_empty() {
        true => goal,
        false if nodes.is_empty() => format!("not yet {goal} on {pending}"),
        false => format!(
            "{goal} on {}; not finished: {pending}",
            some_of(names(&nodes))
        ),
    };
    Ok(plan)
}

impl Switch<'_> {
    /// kube-proxy's config as this phase leaves it. The checks judge this one.
    pub fn wanted_config(&self) -> &ProxyConfig {
        &self.wanted
    }

    pub fn concerns(&self, node: &Node) -> bool {
        runs_on(&self.daemon_set, node)
            || self.cluster.progress(SWITCH, node) != Progress::Untouched
    }

    /// The nodes that the present phase has yet to move.
    pub fn pending(&self) -> Names {
        match self.phase {
            Phase::Forward => unfinished(self.cluster, SWITCH),
            _ => {
                let nodes = labelled(self.cluster, SWITCH);
                names(&those(&nodes, |node| {
                    self.cluster.progress(SWITCH, node) != Progress::Untouched
                }))
            }
        }
    }

    fn go_on(&self, plan: &mut Plan, nodes: &[&Node], request: &Request) -> Result<()> {
        let is_new = |node: &Node| {
            !matches!(
                self.cluster.progress(SWITCH, node),
                Progress::Started | Progress::Finished
            )
        };
        self.check(&mut plan.findings, &those(nodes, is_new));
        self.to_interim(plan, nodes, request.into())?;
        plan.pending = self.pending();
        if request.finished {
            plan.advance(self.cluster, SWITCH, nodes, Event::Verify);
            plan.pending = &plan.pending - &names(nodes);
        }
        let mut ending = plan.sequel();
        self.adopt_mode(&mut ending);
        if !plan.steps.is_empty() || self.has_leftovers() {
            self.end(&mut ending, request);
        }
        plan.later_permissions = ending.steps.iter().filter_map(Step::permission).collect();
        if request.finished && plan.pending.is_empty() {
            plan.steps.extend(ending.steps);
            plan.pending = ending.pending;
        }
        Ok(())
    }

    /// Without a switch under way, that is nothing to do.
    fn go_back(&self, plan: &mut Plan, nodes: &[&Node], request: &Request) {
        if !self.has_leftovers() {
            return;
        }
        self.to_own(plan, nodes, request.into());
        let staying = &self.pending() - &names(nodes);
        if staying.is_empty() {
            self.tidy(plan);
        }
        plan.pending = if request.finished {
            staying
        } else {
            self.pending()
        };
    }

    /// Hands the nodes to kubeadm's DaemonSet, a batch at a time.
    fn end(&self, plan: &mut Plan, request: &Request) {
        let nodes: Vec<_> = self.cluster.nodes().collect();
        let away = those(&nodes, |node| {
            plan.progress(self.cluster, SWITCH, node).is_away()
        });
        let is_within =
            |node: &Node| (request.within.as_ref()).is_none_or(|names| names.contains(node.name()));
        let (due, staying): (Vec<_>, Vec<_>) = away.into_iter().partition(|node| is_within(node));
        for batch in batches::cut(due, &batches::DEFAULT) {
            self.to_own(plan, &batch, request.into());
            plan.steps.push(Step::NextBatch);
        }
        plan.pending = names(&staying);
        if staying.is_empty() {
            self.tidy(plan);
        }
    }

    pub fn to_interim(&self, plan: &mut Plan, nodes: &[&Node], exchange: Exchange) -> Result<()> {
        if nodes.is_empty() {
            return Ok(());
        }
        self.copy_config(plan)?;
        plan.add_affinity(self.cluster, SWITCH);
        let programs = to_hide(self.own_mode, self.interim_mode, exchange);
        let target = rollout::interim_daemon_set();
        match (self.cluster.get(&target), programs) {
            (Some(found), Some(programs))
                if gapless::is_in(found) == programs.is_empty() && self.phase == Phase::Forward =>
            {
                plan.edit(target, hiding_note(programs), move |found| {
                    rollout::update_on_delete(found);
                    gapless::set(found, programs);
                    Ok(())
                });
            }
            _ => {
                let mut daemon_set = rollout::interim_of(&self.daemon_set);
                gapless::set(&mut daemon_set, programs.unwrap_or_default());
                plan.create(self.cluster, target, daemon_set);
            }
        }
        plan.advance(self.cluster, SWITCH, nodes, Event::StopOwn);
        plan.swap(self.cluster, KUBE_PROXY, nodes, Event::StartInterim);
        if exchange.wait {
            plan.wait(INTERIM, nodes, Pods::Ready);
        }
        Ok(())
    }

    pub fn to_own(&self, plan: &mut Plan, nodes: &[&Node], exchange: Exchange) {
        let is_hidden = self.cluster.daemon_set().is_some_and(gapless::is_in);
        let moves = nodes
            .iter()
            .any(|it| plan.progress(self.cluster, SWITCH, it).is_away());
        if let Some(programs) = to_hide(self.interim_mode, self.own_mode, exchange)
            && is_hidden == programs.is_empty()
            && moves
        {
            // The temporary ConfigMap of an earlier release lacks the file.
            self.add_hiding_file(plan);
            plan.edit(kubeadm::daemon_set(), hiding_note(programs), move |found| {
                gapless::set(found, programs);
                Ok(())
            });
        }
        plan.advance(self.cluster, SWITCH, nodes, Event::StopInterim);
        plan.swap(self.cluster, INTERIM, nodes, Event::Return);
        plan.advance(self.cluster, SWITCH, nodes, Event::Return);
        if exchange.wait {
            let wanted = those(nodes, |node| runs_on(&self.daemon_set, node));
            plan.wait(KUBE_PROXY, &wanted, Pods::Ready);
        }
    }

    fn add_hiding_file(&self, plan: &mut Plan) {
        let target = rollout::interim_config_map();
        if self
            .cluster
            .get(&target)
            .is_some_and(|it| it["data"][gapless::KEY].is_null())
        {
            plan.edit(target, gapless::KEY, |found| {
                found["data"][gapless::KEY] = gapless::CONTENT.into();
                Ok(())
            });
        }
    }

    pub fn overrides(&self) -> &Overrides {
        &self.overrides
    }

    pub fn carried(&self) -> &[Carried] {
        &self.carried
    }

    fn new_settings(&self) -> String {
        mode_settings::describe(self.interim_mode, &self.carried, &self.overrides)
    }

    fn interim_config_map(&self) -> Result<Value> {
        let mut copy = rollout::interim_copy(self.config_map);
        mode_settings::write(&mut copy, self.interim_mode, &self.carried, &self.overrides)?;
        copy["data"][gapless::KEY] = gapless::CONTENT.into();
        if !self.overrides.is_empty() {
            copy["data"][OVERRIDES_KEY] = serde_json::to_string(&self.overrides)?.into();
        }
        Ok(copy)
    }

    /// The checks judge kube-proxy's own ConfigMap, so an edit made in mid-switch must reach the copy.
    fn copy_config(&self, plan: &mut Plan) -> Result<()> {
        let (target, copy) = (rollout::interim_config_map(), self.interim_config_map()?);
        match self.cluster.get(&target) {
            // A rollback goes to what has worked.
            Some(found) if found["data"] != copy["data"] && self.phase == Phase::Forward => {
                let what = format!("the edits to kube-proxy's own; {}", self.new_settings());
                plan.edit(target, what, move |found| {
                    found["data"] = copy["data"].clone();
                    Ok(())
                });
            }
            _ => plan.create_as(self.cluster, target, copy, Some(self.new_settings())),
        }
        Ok(())
    }

    /// Follows the last batch. Programs that a rollback hid are the ones that the new mode needs.
    pub fn adopt_mode(&self, plan: &mut Plan) {
        if self.cluster.daemon_set().is_some_and(gapless::is_in) {
            plan.edit(kubeadm::daemon_set(), hiding_note(&[]), |found| {
                gapless::set(found, &[]);
                Ok(())
            });
        }
        let (mode, carried, overrides) = (
            self.interim_mode,
            self.carried.clone(),
            self.overrides.clone(),
        );
        plan.edit(kubeadm::config_map(), self.new_settings(), move |found| {
            mode_settings::write(found, mode, &carried, &overrides)
        });
    }

    /// Once kubeadm's DaemonSet has every node.
    pub fn tidy(&self, plan: &mut Plan) {
        plan.remove_affinity(SWITCH);
        plan.steps.push(Step::Delete(rollout::interim_daemon_set()));
        plan.clear_void_labels(self.cluster, SWITCH);
        plan.steps.push(Step::Delete(rollout::interim_config_map()));
    }

    pub fn has_leftovers(&self) -> bool {
        let interim = [rollout::interim_config_map(), rollout::interim_daemon_set()];
        interim.iter().any(|it| self.cluster.get(it).is_some())
            || self
                .cluster
                .daemon_set()
                .is_some_and(|it| SWITCH.has_edited(it))
    }

    fn check(&self, findings: &mut Findings, nodes: &[&Node]) {
        if self.config_map["immutable"] == true {
            findings.refuse(
                Check::Rollout,
                format!(
                    "{} is immutable, so the switch could not end",
                    kubeadm::config_map()
                ),
                "Create it again with the same data, and without immutable",
            );
        }
        let (old, new) = (self.own_mode, self.interim_mode);
        let image = self
            .daemon_set
            .text(&pod_spec::image_pointer(&self.daemon_set));
        version::check_mode(new, image, &self.wanted, nodes, findings);
        for setting in self.carry(findings) {
            findings.warn(format!(
                "kube-proxy's ConfigMap gets {setting}, as {old} mode has it"
            ));
        }
    }

    /// What the cluster knows of whether the old mode can be kept in force.
    pub fn check_gap(&self, findings: &mut Findings) {
        let (old, new) = match self.phase {
            Phase::Back => (self.interim_mode, self.own_mode),
            _ => (self.own_mode, self.interim_mode),
        };
        if gapless::flushes_ipvs_regardless(old, new, self.cluster.proxy_minor()) {
            let obstacle = "releases before 1.33 flush IPVS even with their programs hidden";
            gapless::refuse(
                old,
                obstacle,
                "Run the playbook switch_mode, which goes by way of iptables mode. Or upgrade",
                findings,
            );
        }
        self.check_hiding(old, new, findings);
    }

    pub fn check_hiding(&self, old: Mode, new: Mode, findings: &mut Findings) {
        if self.cannot_hide() && !gapless::programs_to_hide(old, new).is_empty() {
            let obstacle = format!("its DaemonSet mounts something at {}", gapless::FOLDER);
            gapless::refuse(old, &obstacle, "Mount that elsewhere", findings);
        }
    }

    /// For a caller that hides no program, since no purge of its would remove the old mode's rules.
    pub fn check_plain_restart(&self, plan: &mut Plan) {
        let (old, new, ending) = match self.phase {
            Phase::Back => (self.interim_mode, self.own_mode, INTERIM),
            _ => (self.own_mode, self.interim_mode, KUBE_PROXY),
        };
        if !gapless::programs_to_hide(old, new).is_empty() && !plan.swapped(ending).is_empty() {
            plan.findings.refuse(
                Check::Gap,
                format!(
                    "kube-proxy deletes {old} mode's rules before it has written those of {new} mode, \
                     so connections would fail on each node until its first sync"
                ),
                "Run the playbook unproxy.kube.switch_mode, which keeps the old mode serving \
                 meanwhile. On drained nodes, you can skip this check",
            );
        }
    }

    pub fn cannot_hide(&self) -> bool {
        gapless::folder_is_taken(&self.daemon_set)
    }
}

fn to_hide(old: Mode, new: Mode, exchange: Exchange) -> Option<&'static [&'static str]> {
    Some(match exchange.gapless? {
        true => gapless::programs_to_hide(old, new),
        false => &[],
    })
}

fn hiding_note(programs: &[&str]) -> String {
    match programs {
        [] => "no program hidden".into(),
        _ => format!("hide {}", programs.join(", ")),
    }
}
