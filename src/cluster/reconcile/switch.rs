//! A switch of mode: its checks, its change, its rollback and its end.
//!
//! Each batch moves to a temporary DaemonSet that runs the new mode, and a rollback moves it back.
//! After the last Node, kubeadm's ConfigMap gets the new mode, and a second round of batches hands
//! the nodes to kubeadm's DaemonSet again.

use anyhow::Result;
use serde_json::json;

use super::member::Member;
use super::procedure::{Aim, Checked, Procedure, Standing, View, Words};
use crate::cluster::objects::Node;
use crate::cluster::objects::rollout::{INTERIM, Rollout, SWITCH};
use crate::cluster::plans::switch::{Exchange, Goal, Phase, Switch};
use crate::cluster::plans::{self, Names, Plan, Request, names};
use crate::cluster::preflight;
use crate::ownership::Mode;
use crate::rollout::check::{Check, Findings};
use crate::rollout::lifecycle::State;
use crate::rollout::messages::SAME_SETTINGS;
use crate::rollout::progress::Change;
use crate::rollout::run::Run;
use crate::rollout::{gapless, some_of};

pub struct ModeSwitch;

impl Procedure for ModeSwitch {
    fn rollout(&self) -> Rollout {
        SWITCH
    }

    fn aim(&self, view: View) -> Result<Aim> {
        let settings = view.members.settings();
        // With no mode at all there is no ConfigMap either, and the plan says why.
        let mode = settings.mode.or(view.run.configured_mode);
        let (mode, overrides) = (mode.unwrap_or(Mode::Iptables), settings.overrides.clone());
        let goal = Goal { mode, overrides };
        let first = Goal {
            mode: next_mode(view, mode)?,
            ..goal.clone()
        };
        let switch = Switch::to(first.clone(), view.cluster, &mut Findings::default())?;
        // A switch that goes on without them keeps those that it began with.
        let going_on = switch.as_ref().filter(|it| it.phase == Phase::Forward);
        Ok(Aim {
            mode: Some(first.mode),
            final_mode: (first.mode != mode).then_some(mode),
            overrides: going_on.map_or(goal.overrides, |it| it.overrides().clone()),
            wanted_config: switch.map(|it| it.wanted_config().clone().with_mode(mode)),
        })
    }

    fn pending(&self, view: View) -> Result<Names> {
        let switch = under_way(view)?;
        Ok(switch.map(|it| it.pending()).unwrap_or_default())
    }

    fn changes(&self, view: View, pending: &Names) -> Result<Vec<Option<Change>>> {
        let phase = under_way(view)?.map(|it| it.phase);
        let change = |member: &Member| match (phase, &member.host.spec) {
            (_, spec) if !pending.contains(&spec.node) => {
                let moves_felix = member.felix_edit().is_some_and(|it| !it.is_made);
                (member.is_dirty() || moves_felix).then_some(Change::Clean)
            }
            (Some(Phase::Forward), _) => Some(Change::Switch),
            (Some(Phase::Back), spec) if spec.progress.is_away() => Some(Change::SwitchBack),
            // The others wait for the end of the run.
            (Some(Phase::HandOver), spec) => {
                spec.progress.is_half_done().then_some(Change::HandOver)
            }
            _ => Some(Change::Clean),
        };
        Ok(view.members.iter().map(change).collect())
    }

    fn check(&self, view: View) -> Result<Checked> {
        let request = view.request(&view.due(|it| !it.changes(Change::Clean)));
        let mut plan = plans::switch::plan(view.cluster, &request, goal(view))?;
        let Some(switch) = under_way(view)? else {
            return Ok(Checked {
                plan,
                ..Checked::default()
            });
        };
        preflight::switch(view.cluster, &switch, &mut plan);
        look_ahead(view, &request, &mut plan)?;
        let restarted = plan.swapped(INTERIM);
        let (findings, mut gap) = (&mut plan.findings, Findings::default());
        switch.check_gap(&mut gap);
        if any_changes(view, Change::Switch) {
            findings.extend(gap);
            let mut carried = switch.carried().iter();
            if carried.any(|it| it.section == Mode::Nftables.name())
                && view.members.have_kubespray(view.cluster)
            {
                findings.warn(
                    "Kubespray's kubeadm template has no nftables section, so its next upgrade will drop \
                     the settings that this switch copies there. Put them back after each upgrade",
                );
            }
        } else if any_changes(view, Change::SwitchBack) {
            // Nothing may stand in the way of going back.
            let problems = gap.refusals.into_iter().map(|it| it.problem);
            problems.for_each(|it| findings.warn(it));
        }

        let afterwards = (switch.phase != Phase::Back && !restarted.is_empty()).then(|| {
            format!(
                "Last part: kube-proxy restarts once more, to go back to kubeadm's DaemonSet, on {}",
                some_of(restarted)
            )
        });
        Ok(Checked {
            afterwards,
            gapless: every_node_can_hide(view, findings) && !switch.cannot_hide(),
            plan,
            goes_back: switch.phase == Phase::Back,
            drops_overrides: switch.phase == Phase::Back,
            ..Checked::default()
        })
    }

    fn begin(&self, view: View, nodes: &[&Node]) -> Result<Plan> {
        match nodes {
            [] => Ok(Plan::default()),
            _ if any_changes(view, Change::Switch) => move_pods(view, nodes, Change::Switch),
            _ => move_pods(view, nodes, Change::SwitchBack),
        }
    }

    fn roll_back(
        &self,
        view: View,
        nodes: &[&Node],
        change: Change,
    ) -> Result<(Plan, Option<Mode>)> {
        let mode = under_way(view)?.map(|switch| match change {
            Change::Switch => switch.interim_mode,
            _ => switch.own_mode,
        });
        let plan = move_pods(view, nodes, change)?;
        Ok((plan, mode.or(view.run.configured_mode)))
    }

    fn tidy(&self, view: View) -> Result<Plan> {
        let mut plan = Plan::default();
        if let Some(switch) = under_way(view)?.filter(Switch::has_leftovers) {
            switch.tidy(&mut plan);
        }
        Ok(plan)
    }

    /// In the hand-over a finished node is pending once more.
    fn undone(&self, view: View) -> Result<Names> {
        let switch = under_way(view)?.filter(|it| it.phase != Phase::HandOver);
        Ok(switch.map(|it| it.pending()).unwrap_or_default())
    }

    fn last_steps(&self, view: View) -> Result<Plan> {
        let mut plan = Plan::default();
        match under_way(view)?.filter(|it| it.pending().is_empty()) {
            Some(switch) if switch.phase == Phase::Forward => switch.adopt_mode(&mut plan),
            Some(switch) if switch.has_leftovers() => switch.tidy(&mut plan),
            _ => {}
        }
        Ok(plan)
    }

    fn standing(&self, view: View) -> Result<Option<Standing>> {
        let Some(switch) = under_way(view)? else {
            return Ok(None);
        };
        let (mode, pending) = (mode_name(view.run), switch.pending());
        let (hands_over, left) = (switch.phase == Phase::HandOver, some_of(&pending));
        Ok(Some(Standing {
            outcome: match (pending.is_empty(), hands_over) {
                (true, _) => format!("in {mode} mode"),
                (_, true) => {
                    format!("in {mode} mode, but not yet on kubeadm's DaemonSet on {left}")
                }
                _ => format!("not yet in {mode} mode on {left}"),
            },
            pending,
            hands_over,
        }))
    }

    fn words(&self, run: &Run) -> Words {
        let (mode, last) = (mode_name(run), run.goal().map_or("", Mode::name));
        let (settings, same) = match run.overrides.is_empty() {
            true => (String::new(), ""),
            false => (format!(", with {}", json!(run.overrides)), SAME_SETTINGS),
        };
        Words {
            change: match run.final_mode {
                None => format!("switch kube-proxy to {mode} mode{settings}"),
                Some(_) => format!(
                    "switch kube-proxy in two parts, first to {mode} mode and then to {last} mode{settings}. \
                     Before 1.33, a direct switch would cut all connections through IPVS"
                ),
            },
            done: format!("now in {mode} mode, purged"),
            command: format!("switch_mode -e unproxy_mode={last}{same}"),
        }
    }
}

/// Only the playbook can make the batches of a second part.
fn next_mode(view: View, goal: Mode) -> Result<Mode> {
    let (cluster, begun) = (view.cluster, plans::switch::under_way(view.cluster)?);
    let config = cluster.proxy_config().unwrap_or_default();
    let only_changes_settings = begun.as_ref().zip(config).is_some_and(|(begun, own)| {
        begun.mode == cluster.mode_of(&own) && !begun.overrides.are_in(&own)
    });
    let accepts_a_gap = view.members.skipped().contains(&Check::Gap.name()) && begun.is_none();
    Ok(match view.run.configured_mode {
        Some(own) if view.run.is_planned && !accepts_a_gap && !only_changes_settings => {
            gapless::next_mode(own, begun.map(|it| it.mode), goal, cluster.proxy_minor())
        }
        _ => goal,
    })
}

/// The second part's checks, ahead of the first. They are repeated when it comes.
fn look_ahead(view: View, request: &Request, plan: &mut Plan) -> Result<()> {
    let Some(mode) = view.run.final_mode else {
        return Ok(());
    };
    plan.outcome += &format!(", and then in {mode} mode");
    let last = Goal { mode, ..goal(view) };
    if let Some(switch) = Switch::to(last.clone(), view.cluster, &mut Findings::default())? {
        let mut second = plans::switch::plan(view.cluster, request, last)?;
        preflight::switch(view.cluster, &switch, &mut second);
        switch.check_hiding(switch.own_mode, mode, &mut second.findings);
        plan.findings.extend(second.findings);
    }
    Ok(())
}

fn mode_name(run: &Run) -> &'static str {
    run.mode.map_or("", Mode::name)
}

fn goal(view: View) -> Goal {
    Goal {
        mode: view.run.mode.expect("a switch has a mode"),
        overrides: view.run.overrides.clone(),
    }
}

/// `None` where the cluster is in the middle of something else, which the plan refuses.
fn under_way(view: View<'_>) -> Result<Option<Switch<'_>>> {
    Switch::to(goal(view), view.cluster, &mut Findings::default())
}

fn any_changes(view: View, change: Change) -> bool {
    let mut batch = view.members.in_state(State::Pending);
    batch.any(|it| it.changes(change))
}

/// To the temporary DaemonSet for `Change::Switch`, or else to kubeadm's.
fn move_pods(view: View, nodes: &[&Node], change: Change) -> Result<Plan> {
    let mut plan = Plan::verifying(names(nodes));
    let exchange = Exchange {
        gapless: Some(view.run.gapless),
        wait: true,
    };
    match Switch::to(goal(view), view.cluster, &mut plan.findings)? {
        Some(switch) if change == Change::Switch => {
            switch.to_interim(&mut plan, nodes, exchange)?
        }
        Some(switch) => switch.to_own(&mut plan, nodes, exchange),
        None => {}
    }
    Ok(plan)
}

/// One DaemonSet serves all nodes, so one host cannot accept a gap for itself alone.
fn every_node_can_hide(view: View, findings: &mut Findings) -> bool {
    let unable = view.members.iter().filter(|member| {
        let mut refusals = member.host.spec.status.checks.refusals.iter();
        refusals.any(|refusal| refusal.check == Check::Gap)
    });
    let skipping = unable.clone().filter(|it| !it.settings.checks(Check::Gap));
    if skipping.clone().next().is_some() {
        let skipping = some_of(skipping.map(|it| &it.host.name));
        let problem = format!(
            "the old mode's rules cannot be kept in force on {skipping}, and since all nodes \
             share one DaemonSet, each would then have a gap in its Services"
        );
        findings.warn(&problem);
        findings.refuse(
            Check::Gap,
            problem,
            "Skip this check for all hosts, or for none",
        );
    }
    unable.count() == 0
}
