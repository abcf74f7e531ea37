//! The part of a rollout that needs the API server: fetch, decide, apply.
//!
//! `stages` has what all operations share, and `remove`, `switch` and `restore` have each one's own
//! part. Every stage can be repeated, so a call that is lost is made again on another host.

mod audit;
mod felix;
mod identify;
mod inspect;
mod inventory;
mod left_out;
mod lock;
mod member;
mod members;
pub mod module;
mod on_nodes;
mod procedure;
mod recovery;
mod refusals;
mod remove;
mod restore;
mod retrospect;
mod schedule;
#[cfg(test)]
mod simulation;
mod stages;
mod switch;
mod traffic;

use anyhow::Result;

use super::api::{Unavailable, Unreachable};
use super::apply::{Applied, Executor, Failure, Failures};
use super::fetch::Scope;
use super::locking;
use super::objects::Node;
use super::objects::lease::Denial;
use super::objects::rollout::{CORDONED, REMOVAL, Rollout, SWITCH};
use super::owners::Owners;
use super::plans::{Names, Plan, Step};
use super::server::{Needs, Server};
use super::services::Endpoints;
use super::snapshot::Snapshot;
use crate::ansible::{Report, trace};
use crate::rollout::check::Findings;
use crate::rollout::lifecycle::Event;
use crate::rollout::messages;
use crate::rollout::operation::Operation;
use crate::rollout::protocol::{Batching, Call, Next, Reply, Stage};
use crate::rollout::run::{Course, Run};
use crate::rollout::settings::Settings;
use lock::Hold;
use member::Member;
use members::Members;
use on_nodes::OnNodes;
use procedure::{Procedure, View};
use refusals::Refusals;

struct Reconciler<'a> {
    server: &'a dyn Server,
    report: &'a mut Report,
    procedure: &'static dyn Procedure,
    call: Call,
    run: Run,
    members: Members,
    endpoints: Endpoints,
    owners: Owners,
    check_mode: bool,
    reply: Reply,
}

fn reconcile(
    server: &dyn Server,
    mut call: Call,
    check_mode: bool,
    report: &mut Report,
) -> Result<Reply> {
    let (mut members, mut bad_settings) = (Vec::new(), Refusals::default());
    for host in std::mem::take(&mut call.hosts) {
        match Settings::read(&host.settings, call.operation) {
            Ok(settings) => members.push(Member::new(host, settings)),
            Err(found) => {
                bad_settings.add(&host.name, found.into_iter().map(messages::bad_setting));
            }
        }
    }
    let is_on_nodes = call.run.as_ref().is_some_and(|it| it.is_on_nodes);
    let mut reconciler = Reconciler {
        server,
        report,
        procedure: match call.operation {
            Operation::Remove if is_on_nodes => &OnNodes(Operation::Remove),
            Operation::Switch if is_on_nodes => &OnNodes(Operation::Switch),
            Operation::Restore if is_on_nodes => &OnNodes(Operation::Restore),
            Operation::Remove => &remove::Removal,
            Operation::Switch => &switch::ModeSwitch,
            Operation::Restore => &restore::Restoration,
            Operation::Rehearse | Operation::Verify => &inspect::Inspection,
        },
        run: call.run.take().unwrap_or_default(),
        call,
        members: Members(members),
        endpoints: Endpoints::default(),
        owners: Owners::default(),
        check_mode,
        reply: Reply::default(),
    };
    let stage = reconciler.call.stage;
    let next = trace::timed(format_args!("stage {stage:?}"), || {
        reconciler.run_stage(bad_settings)
    })?;
    let next = reconciler.act_first(next);
    trace::note(format_args!("next stage: {:?}", next.stage));
    Ok(reconciler.into_reply(next))
}

impl Reconciler<'_> {
    fn run_stage(&mut self, bad_settings: Refusals) -> Result<Next> {
        let stage = self.call.stage;
        // After a lost call, whatever was to act is judged as it is.
        let acting = Vec::from_iter(self.members.iter_mut().map(|it| it.host.spec.acts.take()));
        if stage == Stage::Survey {
            return self.survey(bad_settings);
        }
        if self.run.has_ended {
            return Ok(self.close());
        }
        self.require_own_cluster()?;
        if stage == Stage::Plan
            && let Some(next) = self.identify()?
        {
            return Ok(next);
        }
        if stage == Stage::Plan && self.learn_of_proxies() {
            return Ok(Stage::Survey.into());
        }
        let interruption = match self.lock()? {
            Hold::Kept => self.call.lost.as_ref().map(|it| format!("[api] {it}")),
            Hold::Regained(reason) => Some(reason),
            Hold::Denied(denial) => return self.give_way(denial),
        };
        match stage {
            _ if interruption.is_some() => self.stop(interruption),
            Stage::Plan => self.plan(),
            Stage::Listen => self.listen(),
            Stage::Prepare => self.prepare(),
            Stage::Begin => self.begin(),
            Stage::Act => self.act(acting),
            Stage::Conclude | Stage::Verify | Stage::Watch => self.conclude(),
            Stage::Close => Ok(self.close()),
            Stage::Finish => self.finish(),
            Stage::Survey | Stage::Stop | Stage::Report => self.stop(None),
        }
    }

    fn into_reply(mut self, next: Next) -> Reply {
        let has_begun = self.run.holds_lock
            || self.run.hosts_done > 0
            || self.run.is_second_part
            || self.run.awaits_close;
        let only_checks =
            matches!(next.stage, Stage::Survey | Stage::Plan | Stage::Listen) && !has_begun;
        for Member { host, .. } in self.members.iter() {
            let is_in_doubt = host.spec.status.state.is_in_doubt();
            self.reply
                .in_doubt
                .extend(is_in_doubt.then(|| host.name.clone()));
        }
        let specs = self.members.0.into_iter().map(|it| it.into_spec(&self.run));
        Reply {
            next,
            if_lost: match only_checks || self.run.has_ended {
                true => Stage::Report,
                false => Stage::Stop,
            },
            specs: specs.collect(),
            changes: self.report.diff.clone(),
            outcome: self.run.outcome.clone(),
            run: self.run,
            ..self.reply
        }
    }

    fn next_batch(&self) -> Next {
        Next {
            stage: match self.run.prepares {
                true => Stage::Prepare,
                false => Stage::Begin,
            },
            is_new_batch: true,
        }
    }

    /// Every end of a run comes here, so none passes over a node that may have no Services.
    fn end(&mut self, cluster: &Snapshot) -> Result<Next> {
        let half_done = half_done(cluster);
        let only_predicts = self.check_mode && self.run.operation != Operation::Verify
            || self.run.operation == Operation::Rehearse;
        if !half_done.is_empty() && (self.run.outcome.failed || !only_predicts) {
            let line = messages::interrupted(&half_done).to_string();
            self.run.outcome.fail_first(vec![line]);
        }
        if self.run.holds_lock
            && let Err(error) = locking::release(self.server, &self.call.id)
        {
            self.warn(format!("the Lease stays until it expires: {error:#}"));
        }
        (self.run.holds_lock, self.run.has_ended) = (false, true);
        Ok(Next::from(match self.run.awaits_close {
            true => Stage::Close,
            false => Stage::Report,
        }))
    }

    fn refuse(&mut self, cluster: &Snapshot, refusals: Refusals) -> Result<Next> {
        self.note_refusals(refusals);
        self.end(cluster)
    }

    fn note_refusals(&mut self, refusals: Refusals) {
        let mut unclaimed = refusals.of_hosts.clone();
        for member in self.members.iter_mut() {
            let own = unclaimed.extract_if(.., |it| it.0 == member.host.name);
            if own.count() > 0 {
                member.take(Event::Refuse);
            }
        }
        let unclaimed = unclaimed.into_iter().map(|it| it.1);
        self.run.outcome.checks.extend(Findings {
            refusals: unclaimed.chain(refusals.of_cluster.clone()).collect(),
            warnings: Vec::new(),
        });
        let heading = match self.run.hosts_done {
            0 if !self.run.is_second_part => "Refused, and nothing was changed.",
            _ => "Refused, and no further node was touched.",
        };
        let lines = [heading.into()].into_iter();
        self.run.outcome.fail(lines.chain(refusals.lines()));
    }

    fn warn(&mut self, warning: impl Into<String>) {
        self.run.outcome.checks.warn(warning);
    }

    fn rollout(&self) -> Rollout {
        self.procedure.rollout()
    }

    fn goes_on_to_batches(&self) -> bool {
        self.call.batching != Batching::Unknown
    }

    fn view<'a>(&'a self, cluster: &'a Snapshot) -> View<'a> {
        View {
            cluster,
            run: &self.run,
            members: &self.members,
            whole_fleet: self.call.whole_fleet,
        }
    }

    fn snapshot(&self) -> Result<Snapshot> {
        self.read(&Scope::Cluster, Needs::default())
    }

    fn read(&self, scope: &Scope, needs: Needs) -> Result<Snapshot> {
        let mut cluster = self.server.snapshot(scope, needs)?;
        cluster.node_config.clone_from(&self.run.node_config);
        Ok(cluster)
    }

    fn batch_snapshot(&self, needs: Needs) -> Result<Snapshot> {
        let nodes = self.members.iter().map(|it| it.host.spec.node.clone());
        let scope = match self.procedure.reads_every_node() {
            true => Scope::Cluster,
            false => Scope::Batch(nodes.collect()),
        };
        self.read(&scope, needs)
    }

    fn execute(&mut self, plan: &Plan) -> Result<Applied> {
        let executor = Executor {
            server: self.server,
            check_mode: self.check_mode,
            awaits_deletions: true,
            wait_timeout: self.members.longest(|it| it.rollout_timeout),
            claim: self.run.holds_lock.then(|| self.claim()),
            renewed: self.server.instant().into(),
        };
        executor.run(plan, self.report)
    }

    /// What ends the plan, and is no failure of a node in `batch`, is the failure of them all.
    fn apply(&mut self, plan: &Plan, batch: Names) -> Result<Applied> {
        let is_foreign = |applied: &Applied| applied.failures.keys().all(|it| !batch.contains(it));
        let why = match self.execute(plan) {
            Ok(applied) if applied.is_cut_short && is_foreign(&applied) => applied.reasons(),
            Err(error) if !concerns_this_call(&error) => format!("{error:#}"),
            outcome => return outcome,
        };
        let failure = |node| (node, Failure::Request(why.clone()));
        Ok(Applied {
            failures: batch.into_iter().map(failure).collect(),
            is_cut_short: true,
        })
    }

    /// For steps that concern no batch. Their failure fails the run.
    fn apply_or_fail(&mut self, plan: &Plan) -> Result<()> {
        match self.execute(plan).and_then(|it| it.require_success()) {
            Err(error) if !concerns_this_call(&error) => {
                self.run.outcome.fail([format!("{error:#}")]);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn note(&mut self, failures: &Failures) {
        for Member { host, .. } in self.members.iter_mut() {
            if let Some(failure) = failures.get(&host.spec.node) {
                host.spec.course = Course::Failed(failure.to_string());
            }
        }
    }
}

/// Whether the same call may fare otherwise on another host, or must find that the Lease has gone.
fn concerns_this_call(error: &anyhow::Error) -> bool {
    error.is::<Unreachable>() || error.is::<Unavailable>() || error.is::<Denial>()
}

fn half_done(cluster: &Snapshot) -> Names {
    let is_half_done = |node: &&Node| {
        let mut rollouts = [REMOVAL, SWITCH].into_iter();
        rollouts.any(|rollout| cluster.progress(rollout, node).is_half_done())
    };
    let nodes = cluster.nodes().filter(is_half_done);
    nodes.map(|it| it.name().to_owned()).collect()
}

/// Also what a killed run cordoned. A node that may have no Services takes no pods.
fn uncordon(cluster: &Snapshot) -> Vec<Step> {
    let half_done = half_done(cluster);
    let is_due = |node: &&Node| node.label(CORDONED).is_some() && !half_done.contains(node.name());
    let step = |node: &Node| Step::Cordon {
        node: node.name().into(),
        cordoned: false,
    };
    cluster.nodes().filter(is_due).map(step).collect()
}
