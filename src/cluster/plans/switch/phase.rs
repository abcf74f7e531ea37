//! Where a switch stands, from what the operator asks for and what the cluster has.

use anyhow::{Context, Result};
use serde_json::Value;

use super::Switch;
use crate::cluster::checks::{Check, Findings, config_source};
use crate::cluster::objects::rollout::{self, REMOVAL, SWITCH};
use crate::cluster::objects::{backup, kubeadm, mode_settings};
use crate::cluster::snapshot::Snapshot;
use crate::ownership::Mode;
use crate::proxy_config::{Overrides, ProxyConfig};

/// In the temporary ConfigMap: the overrides of the switch under way. `v1` is the format version.
pub(super) const OVERRIDES_KEY: &str = "overrides-v1.json";

/// What kube-proxy is to run with.
#[derive(Clone, Debug)]
pub struct Goal {
    pub mode: Mode,
    pub overrides: Overrides,
}

impl From<Mode> for Goal {
    fn from(mode: Mode) -> Self {
        let overrides = Overrides::default();
        Self { mode, overrides }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// The nodes go to the temporary DaemonSet. Its mode may be the old one, with other settings.
    Forward,
    /// All have, and kubeadm's ConfigMap has the goal. They go to kubeadm's DaemonSet again.
    HandOver,
    /// The goal is what kubeadm's ConfigMap had all along, so any switch under way is undone.
    Back,
}

impl<'a> Switch<'a> {
    /// `None`, with a refusal, where no such switch can be made now.
    pub fn to(
        goal: impl Into<Goal>,
        cluster: &'a Snapshot,
        findings: &mut Findings,
    ) -> Result<Option<Self>> {
        let goal = goal.into();
        let Some((daemon_set, config_map, config)) = own_objects(cluster, findings) else {
            return Ok(None);
        };
        let problems = goal.overrides.problems(&config, cluster.proxy_minor());
        if mode_settings::refuse_overrides(problems, findings) {
            return Ok(None);
        }
        let own_mode = cluster.mode_of(&config);
        let under_way = under_way(cluster)?;
        let interim_mode = under_way.as_ref().map_or(goal.mode, |it| it.mode);
        let Some((phase, overrides)) = phase(goal, under_way, own_mode, &config, findings) else {
            return Ok(None);
        };
        let mut switch = Self {
            cluster,
            phase,
            own_mode,
            interim_mode,
            daemon_set,
            config_map,
            carried: Vec::new(),
            overrides,
            wanted: config.clone(),
            merged: config.clone(),
        };
        if phase == Phase::Forward {
            switch.merged = switch.merged.with(&switch.overrides)?;
            switch.carried = switch.carry(&mut Findings::default());
            switch.wanted = ProxyConfig::in_config_map(&switch.interim_config_map()?)?;
            mode_settings::check_values(&config, &switch.wanted, cluster.proxy_minor(), findings);
        }
        Ok(Some(switch))
    }

    pub(super) fn carry(&self, findings: &mut Findings) -> Vec<mode_settings::Carried> {
        let (old, new) = (self.own_mode, self.interim_mode);
        mode_settings::carry(&self.merged, old, new, &self.overrides, findings)
    }
}

/// kubeadm's DaemonSet without our edits, its ConfigMap, and the config in that.
fn own_objects<'a>(
    cluster: &'a Snapshot,
    findings: &mut Findings,
) -> Option<(Value, &'a Value, ProxyConfig)> {
    let is_removed = match cluster.daemon_set() {
        Some(daemon_set) => REMOVAL.has_edited(daemon_set),
        None => cluster.get(&backup::target()).is_some(),
    };
    if is_removed {
        let problem = "kube-proxy is removed, in whole or in part";
        findings.refuse(Check::Rollout, problem, "Run restore first");
        return None;
    }
    let get = |target| {
        let found = cluster.get(&target);
        found.with_context(|| format!("the cluster has no {target}"))
    };
    let read = || -> Result<_> {
        let (daemon_set, config_map) = (get(kubeadm::daemon_set())?, get(kubeadm::config_map())?);
        let config = ProxyConfig::in_config_map(config_map)?;
        Ok((daemon_set.clone(), config_map, config))
    };
    let (mut daemon_set, config_map, config) = read()
        .map_err(|it| findings.refuse(Check::Rollout, format!("{it:#}"), config_source::REMEDY))
        .ok()?;
    // A switch that has begun can always be ended.
    let has_begun = cluster.get(&rollout::interim_config_map()).is_some();
    SWITCH.remove_affinity(&mut daemon_set);
    (has_begun || config_source::check(cluster, &daemon_set, findings))
        .then_some((daemon_set, config_map, config))
}

pub fn under_way(cluster: &Snapshot) -> Result<Option<Goal>> {
    let target = rollout::interim_config_map();
    let Some(interim) = cluster.get(&target) else {
        return Ok(None);
    };
    let overrides = Overrides::new(interim["data"][OVERRIDES_KEY].clone())
        .with_context(|| format!("cannot read {OVERRIDES_KEY} in {target}"))?;
    let mode = cluster.mode_of(&ProxyConfig::in_config_map(interim)?);
    Ok(Some(Goal { mode, overrides }))
}

/// With the overrides that the temporary DaemonSet runs, or is to run.
fn phase(
    goal: Goal,
    under_way: Option<Goal>,
    own_mode: Mode,
    own: &ProxyConfig,
    findings: &mut Findings,
) -> Option<(Phase, Overrides)> {
    let is_reached = |it: &Goal| it.mode == own_mode && it.overrides.are_in(own);
    let Some(begun) = under_way else {
        let phase = if is_reached(&goal) {
            Phase::Back
        } else {
            Phase::Forward
        };
        return Some((phase, goal.overrides));
    };
    if goal.mode != begun.mode && goal.mode != own_mode {
        let remedy = match begun.mode == own_mode {
            true => "Finish it first".into(),
            false => format!("Finish it, or undo it by switching to {own_mode}"),
        };
        let problem = format!("a switch to {} is under way", begun.mode);
        findings.refuse(Check::Rollout, problem, remedy);
        return None;
    }
    Some(match (goal.mode == begun.mode, is_reached(&goal)) {
        (true, true) if is_reached(&begun) => (Phase::HandOver, begun.overrides),
        (_, true) => (Phase::Back, begun.overrides),
        (false, false) => {
            findings.warn(format!(
                "the switch to {} mode is undone together with its settings. To have \
                 unproxy_proxy_config in {own_mode} mode, run this once more afterwards",
                begun.mode
            ));
            (Phase::Back, begun.overrides)
        }
        // A run that goes on without them must not drop the settings that the first nodes have.
        (true, false) if goal.overrides.is_empty() => (Phase::Forward, begun.overrides),
        (true, false) => (Phase::Forward, goal.overrides),
    })
}
