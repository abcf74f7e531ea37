//! Changing kube-proxy's mode on some nodes while the others keep theirs.
//!
//! A temporary DaemonSet and ConfigMap run the new mode on the labelled nodes. That ConfigMap is
//! made first and deleted last: while it exists, a switch to its mode is under way.

use anyhow::Result;
use serde_json::Value;

use super::{Names, Plan, Pods, Request, Step, labelled, names, those, unfinished};
use crate::cluster::checks::{Check, Findings, owner, some_of, version};
use crate::cluster::objects::mode_settings::{self, Carried};
use crate::cluster::objects::rollout::{self, INTERIM, REMOVAL, SWITCH};
use crate::cluster::objects::scheduling::runs_on;
use crate::cluster::objects::{KUBE_PROXY, NODE, Object, hiding, kubeadm, pod};
use crate::cluster::snapshot::Snapshot;
use crate::ownership::Mode;
use crate::proxy_config::ProxyConfig;
use crate::rollout::progress::{Event, Progress};
use crate::rollout::{batches, gap};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// The nodes go to the temporary DaemonSet.
    Forward,
    /// All have, and kubeadm's ConfigMap has the new mode. They go to kubeadm's DaemonSet again.
    HandOver,
    /// The wanted mode is the one in kubeadm's ConfigMap, so any switch under way is undone.
    Back,
}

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
    config: ProxyConfig,
}

/// The whole of one call of `kube_proxy_switch`.
pub fn plan(cluster: &Snapshot, request: &Request, mode: Mode) -> Result<Plan> {
    let mut plan = Plan::default();
    let chosen = plan.chosen(cluster, request);
    owner::check(cluster, &mut plan.findings);
    let Some(switch) = Switch::to(mode, cluster, &mut plan.findings)? else {
        return Ok(plan);
    };
    let chosen = those(&chosen, |node| switch.concerns(node));
    let nodes = plan.only_up(&chosen, "left as they are, for a later run");
    match switch.phase {
        Phase::Forward => switch.go_on(&mut plan, &nodes, request)?,
        Phase::HandOver => switch.end(&mut plan, request.wait),
        Phase::Back => switch.go_back(&mut plan, &nodes, request),
    }
    plan.outcome = match plan.pending.is_empty() {
        true => format!("in {mode} mode"),
        false if nodes.is_empty() => {
            format!("not yet in {mode} mode on {}", some_of(&plan.pending))
        }
        false => {
            let (done, pending) = (some_of(names(&nodes)), some_of(&plan.pending));
            format!("in {mode} mode on {done}; not finished: {pending}")
        }
    };
    Ok(plan)
}

impl<'a> Switch<'a> {
    /// `None`, with a refusal, where the cluster is in the middle of something else.
    pub fn to(mode: Mode, cluster: &'a Snapshot, findings: &mut Findings) -> Result<Option<Self>> {
        let daemon_set = cluster.daemon_set().filter(|it| !REMOVAL.has_affinity(it));
        let (Some(daemon_set), Some(config_map)) =
            (daemon_set, cluster.get(&kubeadm::config_map()))
        else {
            let problem = "kube-proxy is removed, in whole or in part";
            findings.refuse(Check::Rollout, problem, "Run restore first");
            return Ok(None);
        };
        let config = ProxyConfig::in_config_map(config_map)?;
        let own_mode = cluster.mode_of(&config);
        let interim = cluster.get(&rollout::interim_config_map());
        let interim = interim.map(ProxyConfig::in_config_map).transpose()?;
        let under_way = interim.map(|it| cluster.mode_of(&it));
        let phase = match under_way {
            Some(under_way) if under_way == mode && own_mode == mode => Phase::HandOver,
            _ if own_mode == mode => Phase::Back,
            Some(under_way) if under_way != mode => {
                let remedy = match under_way == own_mode {
                    true => "Finish it first".into(),
                    false => format!("Finish it, or undo it by switching to {own_mode}"),
                };
                let problem = format!("a switch to {under_way} is under way");
                findings.refuse(Check::Rollout, problem, remedy);
                return Ok(None);
            }
            _ => Phase::Forward,
        };
        let mut daemon_set = daemon_set.clone();
        SWITCH.remove_affinity(&mut daemon_set);
        Ok(Some(Self {
            cluster,
            phase,
            own_mode,
            interim_mode: under_way.unwrap_or(mode),
            daemon_set,
            config_map,
            config,
        }))
    }

    pub fn concerns(&self, node: &Value) -> bool {
        runs_on(&self.daemon_set, node)
            || self.cluster.progress(SWITCH, node) != Progress::Untouched
    }

    /// The nodes that the present phase has yet to move.
    pub fn pending(&self) -> Names {
        match self.phase {
            Phase::Forward => unfinished(self.cluster, SWITCH),
            _ => {
                let nodes = labelled(self.cluster, SWITCH);
                names(&those(&nodes, |it| {
                    self.cluster.progress(SWITCH, it) != Progress::Untouched
                }))
            }
        }
    }

    fn go_on(&self, plan: &mut Plan, nodes: &[&Value], request: &Request) -> Result<()> {
        let is_new = |node: &Value| {
            !matches!(
                self.cluster.progress(SWITCH, node),
                Progress::Started | Progress::Finished
            )
        };
        self.check(&mut plan.findings, &those(nodes, is_new));
        self.to_interim(plan, nodes, None, request.wait)?;
        plan.pending = self.pending();
        if request.finished {
            plan.advance(self.cluster, SWITCH, nodes, Event::Verify);
            plan.pending = &plan.pending - &names(nodes);
        }
        let mut ending = plan.sequel();
        self.adopt_mode(&mut ending);
        if !plan.steps.is_empty() || self.has_leftovers() {
            self.end(&mut ending, request.wait);
        }
        plan.later_permissions = ending.steps.iter().filter_map(Step::permission).collect();
        if request.finished && plan.pending.is_empty() {
            plan.steps.extend(ending.steps);
        }
        Ok(())
    }

    /// Without a switch under way, that is nothing to do.
    fn go_back(&self, plan: &mut Plan, nodes: &[&Value], request: &Request) {
        if !self.has_leftovers() {
            return;
        }
        self.to_own(plan, nodes, None, request.wait);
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
    fn end(&self, plan: &mut Plan, wait: bool) {
        let nodes: Vec<_> = self.cluster.all(NODE).collect();
        let away = those(&nodes, |node| {
            plan.progress(self.cluster, SWITCH, node).is_away()
        });
        for batch in batches::cut(away, &batches::DEFAULT) {
            self.to_own(plan, &batch, None, wait);
        }
        self.tidy(plan);
    }

    /// `gapless` says whether the new pods leave the other mode's rules for a purge to remove.
    /// `None` keeps what the rollout has.
    pub fn to_interim(
        &self,
        plan: &mut Plan,
        nodes: &[&Value],
        gapless: Option<bool>,
        wait: bool,
    ) -> Result<()> {
        if nodes.is_empty() {
            return Ok(());
        }
        self.copy_config(plan)?;
        plan.add_affinity(self.cluster, SWITCH);
        let programs = self.to_hide(self.own_mode, self.interim_mode, gapless);
        let target = rollout::interim_daemon_set();
        match (self.cluster.get(&target), programs) {
            (Some(found), Some(programs))
                if hiding::is_in(found) == programs.is_empty() && self.phase == Phase::Forward =>
            {
                plan.edit(target, hiding_note(programs), move |it| {
                    rollout::update_on_delete(it);
                    hiding::set(it, programs);
                    Ok(())
                });
            }
            _ => {
                let mut daemon_set = rollout::interim_of(&self.daemon_set);
                hiding::set(&mut daemon_set, programs.unwrap_or_default());
                plan.create(self.cluster, target, daemon_set);
            }
        }
        plan.advance(self.cluster, SWITCH, nodes, Event::StopOwn);
        plan.swap(self.cluster, KUBE_PROXY, nodes, Event::StartInterim);
        if wait {
            plan.wait(INTERIM, nodes, Pods::Ready);
        }
        Ok(())
    }

    pub fn to_own(&self, plan: &mut Plan, nodes: &[&Value], gapless: Option<bool>, wait: bool) {
        let is_hidden = self.cluster.daemon_set().is_some_and(hiding::is_in);
        let moves = nodes
            .iter()
            .any(|it| plan.progress(self.cluster, SWITCH, it).is_away());
        if let Some(programs) = self.to_hide(self.interim_mode, self.own_mode, gapless)
            && is_hidden == programs.is_empty()
            && moves
        {
            // The temporary ConfigMap of an earlier release lacks the file.
            self.add_hiding_file(plan);
            plan.edit(kubeadm::daemon_set(), hiding_note(programs), move |it| {
                hiding::set(it, programs);
                Ok(())
            });
        }
        plan.advance(self.cluster, SWITCH, nodes, Event::StopInterim);
        plan.swap(self.cluster, INTERIM, nodes, Event::Return);
        plan.advance(self.cluster, SWITCH, nodes, Event::Return);
        if wait {
            let wanted = those(nodes, |node| runs_on(&self.daemon_set, node));
            plan.wait(KUBE_PROXY, &wanted, Pods::Ready);
        }
    }

    fn to_hide(
        &self,
        old: Mode,
        new: Mode,
        gapless: Option<bool>,
    ) -> Option<&'static [&'static str]> {
        gapless.map(|it| {
            if it {
                gap::programs_to_hide(old, new)
            } else {
                &[]
            }
        })
    }

    fn add_hiding_file(&self, plan: &mut Plan) {
        let target = rollout::interim_config_map();
        if self
            .cluster
            .get(&target)
            .is_some_and(|it| it["data"][hiding::KEY].is_null())
        {
            plan.edit(target, hiding::KEY, |it| {
                it["data"][hiding::KEY] = hiding::CONTENT.into();
                Ok(())
            });
        }
    }

    pub fn carried(&self) -> Vec<Carried> {
        mode_settings::carry(
            &self.config,
            self.own_mode,
            self.interim_mode,
            &mut Findings::default(),
        )
    }

    fn new_settings(&self) -> String {
        let carried = self.carried().into_iter().map(|it| format!("; {it}"));
        format!("mode: {}{}", self.interim_mode, carried.collect::<String>())
    }

    /// The checks judge kube-proxy's own ConfigMap, so an edit made in mid-switch must reach the copy.
    fn copy_config(&self, plan: &mut Plan) -> Result<()> {
        let target = rollout::interim_config_map();
        let mut copy = rollout::interim_copy(self.config_map);
        mode_settings::write(&mut copy, self.interim_mode, &self.carried())?;
        copy["data"][hiding::KEY] = hiding::CONTENT.into();
        match self.cluster.get(&target) {
            // A rollback goes to what has worked.
            Some(found) if found["data"] != copy["data"] && self.phase == Phase::Forward => {
                plan.edit(target, "the edits to kube-proxy's own", move |it| {
                    it["data"] = copy["data"].clone();
                    Ok(())
                });
            }
            _ => plan.create_as(self.cluster, target, copy, self.new_settings()),
        }
        Ok(())
    }

    /// Follows the last batch. Programs that a rollback hid are the ones that the new mode needs.
    pub fn adopt_mode(&self, plan: &mut Plan) {
        if self.cluster.daemon_set().is_some_and(hiding::is_in) {
            plan.edit(kubeadm::daemon_set(), hiding_note(&[]), |it| {
                hiding::set(it, &[]);
                Ok(())
            });
        }
        let (mode, carried) = (self.interim_mode, self.carried());
        plan.edit(kubeadm::config_map(), self.new_settings(), move |it| {
            mode_settings::write(it, mode, &carried)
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
                .is_some_and(|it| SWITCH.has_affinity(it))
    }

    fn check(&self, findings: &mut Findings, nodes: &[&Value]) {
        let mut volumes = pod::spec(&self.daemon_set).items("/volumes").iter();
        if !volumes.any(|volume| volume.text("/configMap/name") == KUBE_PROXY) {
            findings.refuse(
                Check::Rollout,
                format!(
                    "{} does not mount {}",
                    kubeadm::daemon_set(),
                    kubeadm::config_map()
                ),
                "Change the mode where this kube-proxy takes its configuration from",
            );
        }
        let (old, new) = (self.own_mode, self.interim_mode);
        let image = self.daemon_set.text(&pod::image_pointer(&self.daemon_set));
        version::check_mode(new.name(), image, &self.config, nodes, findings);
        for setting in mode_settings::carry(&self.config, old, new, findings) {
            findings.warn(format!(
                "kube-proxy's ConfigMap gets {setting}, as {old} mode has it"
            ));
        }
        if new == Mode::Nftables && self.config.node_port_addresses().is_empty() {
            findings.warn(
                "in nftables mode node ports answer only on a node's primary address, unless \
                 nodePortAddresses names others, and never on localhost",
            );
        }
    }

    /// What the cluster knows of whether the old mode can be kept in force.
    pub fn check_gap(&self, findings: &mut Findings) {
        let (old, new) = match self.phase {
            Phase::Back => (self.interim_mode, self.own_mode),
            _ => (self.own_mode, self.interim_mode),
        };
        if gap::flushes_ipvs_regardless(old, new, self.cluster.proxy_minor()) {
            let obstacle = "releases before 1.33 flush IPVS even with their programs hidden";
            gap::refuse(
                old,
                obstacle,
                "Switch to iptables mode first, or upgrade",
                findings,
            );
        }
        if self.cannot_hide() && !gap::programs_to_hide(old, new).is_empty() {
            let obstacle = format!("its DaemonSet mounts something at {}", gap::FOLDER);
            gap::refuse(old, &obstacle, "Mount that elsewhere", findings);
        }
    }

    pub fn cannot_hide(&self) -> bool {
        hiding::folder_is_taken(&self.daemon_set)
    }
}

fn hiding_note(programs: &[&str]) -> String {
    match programs {
        [] => "no program hidden".into(),
        _ => format!("hide {}", programs.join(", ")),
    }
}
