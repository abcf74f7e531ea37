//! The one executor of a plan's steps: for the modules, the rollout and its simulation.

mod pods;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::api::{Forbidden, Unreachable};
use super::checks::{Check, some_of};
use super::locking;
use super::objects::lease::Claim;
use super::objects::rollout::{self, SWITCH};
use super::objects::{NODE, Object, ObjectRef};
use super::plans::{Names, Plan, Pods, Step};
use super::server::Server;
use crate::ansible::{Report, sample, trace};

const HEARTBEAT: Duration = Duration::from_secs(15);

/// Why each node that did not make it did not.
pub type Failures = BTreeMap<String, Failure>;

#[derive(Clone, Debug)]
pub enum Failure {
    /// A request failed, and may succeed from another host.
    Request(String),
    /// Its pods did not do as they should.
    Pods(String),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (Self::Request(why) | Self::Pods(why)) = self;
        out.write_str(why)
    }
}

#[derive(Default)]
pub struct Applied {
    pub failures: Failures,
    /// Those failures have kept steps from running that concern other nodes too.
    pub is_cut_short: bool,
}

impl Applied {
    pub fn reasons(&self) -> String {
        sample(self.failures.values(), 10, "; ")
    }

    pub fn require_success(&self) -> Result<()> {
        anyhow::ensure!(self.failures.is_empty(), self.reasons());
        Ok(())
    }
}

/// Adds a refusal for whatever the plan, or the rest of its rollout, is not allowed to do.
pub fn check_permissions(server: &dyn Server, plan: &mut Plan) -> Result<()> {
    let mut needed: BTreeSet<_> = plan.steps.iter().filter_map(Step::permission).collect();
    if !needed.is_empty() {
        needed.extend(plan.later_permissions.iter().cloned());
    }
    let mut denied = Vec::new();
    for (verb, target) in needed {
        if !server.is_allowed(verb, &target)? {
            denied.push(format!("{verb} {target}").trim_end().to_owned());
        }
    }
    if !denied.is_empty() {
        plan.findings.refuse(
            Check::Permissions,
            format!("the kubeconfig's user may not {}", denied.join(", ")),
            "Grant that, or use an administrator's kubeconfig",
        );
    }
    Ok(())
}

/// Notes a step that is done, or in check mode would be.
fn record(step: &Step, report: &mut Report) {
    if let Step::Delete(target) = step
        && report.removed.is_some()
    {
        report.count_removed(target.kind.plural, 1);
    }
    if let Some(line) = step.describe() {
        report.changed = true;
        report.diff.push(line);
    }
}

pub struct Executor<'a> {
    pub server: &'a dyn Server,
    /// The steps are only recorded.
    pub check_mode: bool,
    pub awaits_deletions: bool,
    pub wait_timeout: Duration,
    /// The Lease that the caller holds. Losing it to another run ends the plan.
    pub claim: Option<Claim>,
    pub renewed: Cell<Instant>,
}

impl Executor<'_> {
    /// Later steps leave a failed node alone, and one that relies on all before it ends the plan.
    /// What fails for the whole cluster is an error.
    pub fn run(&self, plan: &Plan, report: &mut Report) -> Result<Applied> {
        let mut applied = Applied::default();
        for step in &plan.steps {
            if self.check_mode {
                record(step, report);
                continue;
            }
            if !applied.failures.is_empty() && step.relies_on_all() && !plan.ends_an_outage {
                trace::note(format_args!("{step}: left out, with all after it"));
                applied.is_cut_short = true;
                break;
            }
            self.heartbeat()?;
            trace::timed(step, || self.step(step, &mut applied.failures, report))?;
        }
        Ok(applied)
    }

    fn step(&self, step: &Step, failed: &mut Failures, report: &mut Report) -> Result<()> {
        let sound = |nodes: &Names| nodes - &failed.keys().cloned().collect();
        let failures = match step {
            Step::Write {
                target,
                verb,
                change,
                ..
            } => {
                let written = self.server.write(target, change);
                written.with_context(|| format!("cannot {verb} {target}"))?;
                Failures::new()
            }
            Step::Delete(target) => {
                let deleted = self.server.delete(target);
                deleted.with_context(|| format!("cannot delete {target}"))?;
                record(step, report);
                return self.await_deletion(target);
            }
            Step::Mark { node, .. } | Step::Cordon { node, .. } if failed.contains_key(node) => {
                return Ok(());
            }
            Step::Mark {
                node,
                rollout,
                progress,
            } => self.patch_node(node, &rollout.mark(*progress))?,
            Step::Cordon { node, cordoned } => {
                self.patch_node(node, &rollout::cordon(*cordoned))?
            }
            Step::Await {
                daemon_set,
                nodes,
                until,
            } => self.await_proxy(daemon_set, sound(nodes), *until, None)?,
            Step::Swap {
                daemon_set,
                nodes,
                then,
            } => {
                let mark = SWITCH.mark(*then);
                self.await_proxy(daemon_set, sound(nodes), Pods::Gone, Some(&mark))?
            }
            Step::KeepPods => match self.keep_pods() {
                // The DaemonSet then restarts them by its own update strategy.
                Err(error) if error.is::<Forbidden>() => Failures::new(),
                outcome => outcome.map(|()| Failures::new())?,
            },
            Step::Evict { nodes, timeout } => self.evict(&sound(nodes), *timeout)?,
            Step::Restart(pods) => self.restart(pods)?,
            Step::NextBatch => Failures::new(),
        };
        if failures.is_empty() {
            record(step, report);
        }
        for (node, failure) in &failures {
            trace::note(format_args!("Node {node} has failed: {failure}"));
        }
        failed.extend(failures);
        Ok(())
    }

    fn patch_node(&self, node: &str, patch: &Value) -> Result<Failures> {
        match self.server.patch(&NODE.named(node), patch) {
            Err(error) if !error.is::<Unreachable>() => {
                let failure = Failure::Request(format!("cannot label Node {node}: {error:#}"));
                Ok([(node.to_owned(), failure)].into())
            }
            outcome => outcome.map(|()| Failures::new()),
        }
    }

    fn await_deletion(&self, target: &ObjectRef) -> Result<()> {
        let start = self.server.instant();
        while self.awaits_deletions
            && let Some(object) = self.server.get(target)?
        {
            if !self.pause(start, self.wait_timeout)? {
                bail!(
                    "after {} s, {target} is still there (finalizers: [{}])",
                    self.wait_timeout.as_secs(),
                    some_of(object.words("/metadata/finalizers"))
                );
            }
        }
        Ok(())
    }

    /// Between two looks of a wait that began at `start`. False once its time is up.
    fn pause(&self, start: Instant, timeout: Duration) -> Result<bool> {
        let waited = self.server.instant() - start;
        if waited < timeout {
            self.heartbeat()?;
            let (shortest, longest) = (Duration::from_millis(100), Duration::from_secs(3));
            self.server.sleep((waited / 5).clamp(shortest, longest));
        }
        Ok(waited < timeout)
    }

    fn heartbeat(&self) -> Result<()> {
        match (&self.claim, self.server.instant()) {
            (Some(claim), now) if now - self.renewed.get() > HEARTBEAT => {
                self.renewed.set(now);
                locking::renew(self.server, claim)
            }
            _ => Ok(()),
        }
    }
}
