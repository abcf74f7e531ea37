//! A removal: its checks, its change, its rollback and its end.
//!
//! Each batch gets the label that keeps kube-proxy's DaemonSet off it. Its nodes then detach
//! kube-proxy's rules, and purge them only if their probes still answer. A rollback takes the label
//! off again. After the last Node, the objects are deleted.

use anyhow::Result;

use super::member::Member;
use super::members::Members;
use super::procedure::{Checked, Procedure, View, Words};
use crate::cluster::checks::replacement;
use crate::cluster::objects::Node;
use crate::cluster::objects::rollout::REMOVAL;
use crate::cluster::plans::{self, Names, Plan, Step};
use crate::cluster::preflight::{self, Dependants};
use crate::cluster::server::Needs;
use crate::ownership::Mode;
use crate::rollout::check::{Check, Findings};
use crate::rollout::lifecycle::State;
use crate::rollout::probe::Probe;
use crate::rollout::progress::Change;
use crate::rollout::run::{NodeSpec, Run};
use crate::rollout::some_of;

pub struct Removal;

impl Procedure for Removal {
    fn pending(&self, view: View) -> Result<Names> {
        Ok(plans::unfinished(view.cluster, REMOVAL))
    }

    fn changes(&self, view: View, pending: &Names) -> Result<Vec<Option<Change>>> {
        let change = |member: &Member| {
            let is_pending = pending.contains(&member.host.spec.node);
            match is_pending && view.cluster.daemon_set().is_some() {
                true => Some(Change::Remove),
                false => (is_pending || member.is_dirty()).then_some(Change::Clean),
            }
        };
        Ok(view.members.iter().map(change).collect())
    }

    fn check(&self, view: View) -> Result<Checked> {
        let request = view.request(&view.due(|it| it.changes(Change::Remove)));
        let mut plan = plans::remove::plan(view.cluster, &request)?;
        check_replacement(view, &mut plan);
        Ok(Checked {
            plan,
            replacement: replacements(view).collect(),
            ..Checked::default()
        })
    }

    fn batch_needs(&self, members: &Members) -> Needs {
        let mut batch = members.in_state(State::Pending);
        Needs {
            replacements: batch.any(|it| it.settings.checks(Check::Replacement)),
            hazards: members.have_a_replacement_in_ipvs(),
        }
    }

    fn begin(&self, view: View, nodes: &[&Node]) -> Result<Plan> {
        let mut plan = match nodes {
            [] => Plan::default(),
            _ => plans::remove::plan(view.cluster, &view.batch_request(nodes))?,
        };
        plan.steps.extend(hand_over_health_checks(
            view,
            view.members.in_state(State::Pending),
        ));
        dependants(view, |_| false).check(view.cluster, &mut plan.findings);
        Ok(plan)
    }

    fn roll_back(&self, view: View, nodes: &[&Node], _: Change) -> Result<(Plan, Option<Mode>)> {
        let plan = plans::restore::roll_back(view.cluster, nodes);
        Ok((plan, view.run.configured_mode))
    }

    fn last_steps(&self, view: View) -> Result<Plan> {
        plans::remove::plan(view.cluster, &view.request(&[]))
    }

    fn words(&self, _: &Run) -> Words {
        Words {
            change: "remove kube-proxy".into(),
            done: "kube-proxy is off, purged".into(),
            command: "remove".into(),
        }
    }
}

pub fn check_replacement(view: View, plan: &mut Plan) {
    let pending = view.members.in_state(State::Pending);
    plan.steps.extend(hand_over_health_checks(view, pending));
    let dependants = dependants(view, |it| it.settings.restart_agents);
    preflight::removal(view.cluster, &dependants, &view.members.skipped(), plan);
    warn_of_restarts(view, &mut plan.findings);
}

pub fn replacements(view: View<'_>) -> impl Iterator<Item = String> {
    replacement::agents(view.cluster).map(|it| it.product.plugin.name.to_owned())
}

/// A node's count is known only in check mode. It lacks what the plugin itself translates.
fn warn_of_restarts(view: View, findings: &mut Findings) {
    let undrained = view.due(|member| {
        let settings = &member.settings;
        member.host.spec.plugin.restart_breaks_connections
            && settings.restart_agents
            && settings.drain.is_none()
    });
    let stale = replacement::stale_pods(view.cluster, &undrained).into_iter();
    let stale = Names::from_iter(stale.map(|it| it.node));
    let specs = view.members.iter().map(|it| &it.host.spec);
    let specs = Vec::from_iter(specs.filter(|it| stale.contains(&it.node)));
    let describe = |spec: &&NodeSpec| {
        // Only check mode foresees the purge.
        let foreseen = spec
            .status
            .purges
            .iter()
            .find(|purge| !purge.removed.is_empty());
        match foreseen.map(|purge| purge.connections.kept + purge.connections.lost) {
            Some(count) => format!("{} (at least {count} open)", spec.node),
            None => spec.node.clone(),
        }
    };
    if let Some(first) = specs.first() {
        findings.warn(format!(
            "if the restart of {}'s agent turns its replacement on, it breaks open connections to \
             Services on {}. To move the pods away first, set unproxy_drain.",
            first.plugin.name(),
            some_of(specs.iter().map(describe))
        ));
    }
}

/// An agent that started beside kube-proxy found its ports taken. This step follows the end of
/// kube-proxy's pod, whose rules still serve while the agent starts again.
pub fn hand_over_health_checks<'a>(
    view: View,
    batch: impl Iterator<Item = &'a Member>,
) -> Option<Step> {
    let batch = batch.filter(|member| {
        let needs_it = |probe: &Probe| member.host.spec.plugin.needs_a_restart_for(&probe.target);
        member.settings.restart_agents
            && member.changes(Change::Remove)
            && member.probes(view.run).iter().any(needs_it)
    });
    let nodes = Vec::from_iter(batch.filter_map(|it| it.node(view.cluster)));
    let agents = replacement::agent_pods(view.cluster, &nodes);
    (!agents.is_empty()).then_some(Step::Restart(agents))
}

/// Each host by its own settings. Ahead of its batch, a stale agent may yet be restarted.
pub fn dependants(view: View, restart_follows: fn(&Member) -> bool) -> Dependants {
    let checks = |member: &Member| member.settings.checks(Check::Replacement);
    Dependants {
        on_present_agents: view.due(|it| checks(it) && !restart_follows(it)),
        on_restarted_agents: view.due(|it| checks(it) && restart_follows(it)),
        may_roll_back: true,
    }
}
