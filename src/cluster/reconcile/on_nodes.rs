//! A removal, a switch or a restore where the nodes start kube-proxy.
//!
//! The cluster only keeps the labels. Between a batch's label and its purge comes `Stage::Act`, in
//! which each node stops or starts its kube-proxy.

use anyhow::Result;
use serde_json::json;

use super::procedure::{Aim, Checked, Procedure, View, Words};
use super::{Member, Members, half_done, remove, restore, switch};
use crate::cluster::checks::{Check, Findings, hazards, owner, replacement, version};
use crate::cluster::objects::rollout::{REMOVAL, Rollout, SWITCH};
use crate::cluster::objects::{Node, mode_settings};
use crate::cluster::plans::{Names, Plan, Step};
use crate::cluster::server::Needs;
use crate::model::releases::NFTABLES_NEEDS_MODPROBE;
use crate::ownership::Mode;
use crate::proxy_config::{KEY, ProxyConfig};
use crate::rollout::lifecycle::State;
use crate::rollout::node_proxy::{NodeProxy, Now};
use crate::rollout::operation::Operation;
use crate::rollout::progress::{Change, Progress};
use crate::rollout::run::Run;
use crate::rollout::{gapless, listed, some_of};

pub struct OnNodes(pub Operation);

impl Procedure for OnNodes {
    fn rollout(&self) -> Rollout {
        if self.0 == Operation::Switch {
            SWITCH
        } else {
            REMOVAL
        }
    }

    fn aim(&self, view: View) -> Result<Aim> {
        let (settings, own) = (view.members.settings(), view.run.configured_mode);
        let (Operation::Switch, Some(own)) = (self.0, own) else {
            let mode = match self.0 {
                Operation::Restore => own,
                Operation::Switch => settings.mode,
                _ => None,
            };
            return Ok(Aim {
                mode,
                ..Aim::default()
            });
        };
        let goal = settings.mode.unwrap_or(own);
        let has_units = proxies(view).all(|(_, proxy)| proxy.unit.is_some());
        let first = match view.run.is_planned && has_units && settings.checks(Check::Gap) {
            true => gapless::next_mode(own, None, goal, view.cluster.proxy_minor()),
            false => goal,
        };
        Ok(Aim {
            mode: Some(first),
            final_mode: (first != goal).then_some(goal),
            overrides: settings.overrides.clone(),
            wanted_config: None,
        })
    }

    fn pending(&self, view: View) -> Result<Names> {
        let open = view.members.iter().filter(|it| !it.is(State::Done));
        let open = open.filter(|it| change(view.run, it).is_some());
        Ok(&half_done(view.cluster) | &open.map(|it| it.host.spec.node.clone()).collect())
    }

    fn changes(&self, view: View, _: &Names) -> Result<Vec<Option<Change>>> {
        Ok(view.members.iter().map(|it| change(view.run, it)).collect())
    }

    fn check(&self, view: View) -> Result<Checked> {
        let (cluster, due) = (view.cluster, view.due(|it| !it.changes(Change::Clean)));
        let mut plan = self.mark(&due, self.first_label());
        plan.outcome = outcome(view, view.run.goal());
        if self.0 != Operation::Restore {
            owner::check_beside_nodes(cluster, view.run.goal(), &mut plan.findings);
        }
        let other = if self.0 == Operation::Switch {
            REMOVAL
        } else {
            SWITCH
        };
        if cluster
            .nodes()
            .any(|it| cluster.progress(other, it).is_cut_off())
        {
            plan.findings.refuse(
                Check::Rollout,
                "another kind of change is half done",
                "Finish it first: a switch with switch_mode, and a removal with remove or restore",
            );
        }
        match (self.0, view.run.goal()) {
            (Operation::Remove, _) => remove::check_replacement(view, &mut plan),
            (Operation::Switch, Some(goal)) => check_switch(view, goal, &mut plan.findings)?,
            (Operation::Restore, _) => check_restore(view, &due, &mut plan),
            _ => {}
        }
        for (_, proxy) in proxies(view).filter(|it| it.0.host.spec.plugin.serves_through_ipvs()) {
            let can_spare = proxy.unit.is_some() && proxy.minor >= Some(NFTABLES_NEEDS_MODPROBE);
            if proxy.mode == Mode::Nftables && self.0 != Operation::Switch && !can_spare {
                let obstacle = "that takes a systemd unit and kube-proxy 1.34";
                let occasion = match self.0 {
                    Operation::Remove => gapless::Occasion::Rollback,
                    _ => gapless::Occasion::Restore,
                };
                gapless::refuse_the_flush(occasion, obstacle, &mut plan.findings);
            }
        }
        Ok(Checked {
            plan,
            goes_back: self.0 == Operation::Restore,
            afterwards: means(view),
            replacement: remove::replacements(view)
                .filter(|_| self.0 == Operation::Remove)
                .collect(),
            ..Checked::default()
        })
    }

    fn batch_needs(&self, members: &Members) -> Needs {
        self.by_daemon_set().batch_needs(members)
    }

    fn begin(&self, view: View, nodes: &[&Node]) -> Result<Plan> {
        let mut plan = self.mark(nodes, self.first_label());
        if self.0 == Operation::Remove {
            remove::dependants(view, |_| false).check(view.cluster, &mut plan.findings);
        }
        Ok(plan)
    }

    fn roll_back(&self, view: View, nodes: &[&Node], _: Change) -> Result<(Plan, Option<Mode>)> {
        Ok((
            self.mark(nodes, Progress::Unverified),
            view.run.configured_mode,
        ))
    }

    /// A finished node needs no label, since it shows by itself what it has.
    fn last_steps(&self, view: View) -> Result<Plan> {
        let is_finished =
            |it: &&Node| view.cluster.progress(self.rollout(), it) == Progress::Finished;
        let finished = Vec::from_iter(view.cluster.nodes().filter(is_finished));
        let mut plan = self.mark(&finished, Progress::Untouched);
        (plan.outcome, plan.pending) = (outcome(view, view.run.mode), self.pending(view)?);
        Ok(plan)
    }

    fn words(&self, run: &Run) -> Words {
        self.by_daemon_set().words(run)
    }
}

impl OnNodes {
    fn by_daemon_set(&self) -> &'static dyn Procedure {
        match self.0 {
            Operation::Remove => &remove::Removal,
            Operation::Switch => &switch::ModeSwitch,
            _ => &restore::Restoration,
        }
    }

    fn first_label(&self) -> Progress {
        match self.0 {
            Operation::Restore => Progress::Unverified,
            _ => Progress::Started,
        }
    }

    fn mark(&self, nodes: &[&Node], progress: Progress) -> Plan {
        let mark = |node: &&Node| Step::Mark {
            node: node.name().into(),
            rollout: self.rollout(),
            progress,
        };
        Vec::from_iter(nodes.iter().map(mark)).into()
    }
}

/// The text of a node's config in that mode, with the run's settings.
pub fn wanted(proxy: &NodeProxy, run: &Run, mode: Mode, findings: &mut Findings) -> Result<String> {
    let merged = proxy.config()?.with(&run.overrides)?;
    let carried = mode_settings::carry(&merged, proxy.mode, mode, &run.overrides, findings);
    let mut holder = json!({"data": {KEY: proxy.config}});
    mode_settings::write(&mut holder, mode, &carried, &run.overrides)?;
    Ok(holder["data"][KEY].as_str().unwrap_or_default().into())
}

fn change(run: &Run, member: &Member) -> Option<Change> {
    let spec = &member.host.spec;
    let own = spec
        .proxy
        .as_ref()
        .and_then(|it| it.change(run, spec.progress));
    let moves_felix = member.felix_edit().is_some_and(|it| !it.is_made);
    let is_dirty = member.is_dirty() || spec.progress.is_half_done() || moves_felix;
    own.or((is_dirty && run.operation != Operation::Restore).then_some(Change::Clean))
}

fn proxies(view: View<'_>) -> impl Iterator<Item = (&Member, &NodeProxy)> + Clone {
    let all = view
        .members
        .iter()
        .filter_map(|it| Some((it, it.host.spec.proxy.as_ref()?)));
    all.filter(|it| !it.0.changes(Change::Clean))
}

fn check_switch(view: View, goal: Mode, findings: &mut Findings) -> Result<()> {
    let (run, mut last) = (view.run, None);
    for (member, proxy) in proxies(view).filter(|it| it.0.changes(Change::Switch)) {
        let (config, minor) = (
            proxy.config()?,
            proxy.minor.unwrap_or(view.cluster.proxy_minor()),
        );
        if proxy.now == Now::Removed {
            findings.refuse(
                Check::Rollout,
                "kube-proxy is removed, in whole or in part",
                "Run restore first",
            );
        } else if proxy.unit.is_none() && !run.overrides.is_empty() {
            let problem =
                "unproxy_proxy_config cannot reach a kube-proxy that your task files start";
            findings.refuse(
                Check::Settings,
                problem,
                "Make those settings in the task files",
            );
        } else if !mode_settings::refuse_overrides(run.overrides.problems(&config, minor), findings)
        {
            let wanted = ProxyConfig::parse(&wanted(proxy, run, goal, findings)?)?;
            let nodes = Vec::from_iter(member.node(view.cluster));
            mode_settings::check_values(&config, &wanted, minor, findings);
            version::check_mode(
                goal,
                &format!("kube-proxy:v1.{minor}"),
                &wanted,
                &nodes,
                findings,
            );
            last = Some(wanted);
        }
        let next = run.mode.unwrap_or(goal);
        if has_a_gap(proxy, next) {
            let obstacle = "your task files start it, with nothing to keep it from that";
            gapless::refuse(
                proxy.mode,
                obstacle,
                "Switch outside working hours with this check skipped",
                findings,
            );
        } else if gapless::flushes_ipvs_regardless(proxy.mode, next, minor) {
            let obstacle = "releases before 1.33 flush IPVS even with their programs hidden";
            gapless::refuse(
                proxy.mode,
                obstacle,
                "Run the playbook switch_mode",
                findings,
            );
        }
    }
    if last.is_some() {
        hazards::check(view.cluster, last.as_ref(), findings);
    }
    Ok(())
}

fn check_restore(view: View, due: &[&Node], plan: &mut Plan) {
    replacement::check_restore(view.cluster, due, view.run.mode, &mut plan.findings);
    let settings = view.members.settings();
    let is_other = |(_, proxy): (_, &NodeProxy)| settings.mode.is_some_and(|it| it != proxy.mode);
    if proxies(view).any(is_other) || !settings.overrides.is_empty() || settings.image.is_some() {
        let line = "a kube-proxy that its node starts comes back as it was. For another mode or other \
                    settings, run switch_mode afterwards";
        plan.unmet.push(line.into());
    }
}

fn has_a_gap(proxy: &NodeProxy, mode: Mode) -> bool {
    proxy.unit.is_none() && !gapless::programs_to_hide(proxy.mode, mode).is_empty()
}

/// For the plan.
fn means(view: View) -> Option<String> {
    let describe = |(_, proxy): (_, &NodeProxy)| match (&proxy.unit, view.run.mode) {
        (Some(unit), _) => format!("the systemd unit {unit}"),
        (None, Some(mode)) if view.run.operation == Operation::Switch => {
            match has_a_gap(proxy, mode) {
                true => "your task files, WITH A GAP in each node's Services until its first sync"
                    .into(),
                false => "your task files, with no gap if they leave its rules in place".into(),
            }
        }
        _ => "your task files".into(),
    };
    let all = Names::from_iter(proxies(view).map(describe));
    Some(format!("kube-proxy is changed by way of {}", listed(all)?))
}

/// Of the hosts outside the run nothing is known.
fn outcome(view: View, mode: Option<Mode>) -> String {
    let reached = view
        .members
        .iter()
        .filter(|it| it.is_up() && it.host.spec.proxy.is_some());
    let place = match view.whole_fleet && view.members.iter().all(Member::is_up) {
        true => "every node".into(),
        false => some_of(reached.map(|it| &it.host.name)),
    };
    match (view.run.operation, mode) {
        (Operation::Switch, Some(mode)) => format!("in {mode} mode on {place}"),
        (Operation::Remove, ..) => format!("off {place}"),
        _ => format!("on {place}"),
    }
}
