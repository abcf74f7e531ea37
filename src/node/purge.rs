//! `netfilter_purge` and `ipvs_purge`: one sequence of steps, each with its own share of the plan.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use super::carry::Carry;
use super::flows::Journal;
use super::observe::look;
use super::options::{
    self, CONFIG_FILE, EXCLUDE_CIDRS, KEEP_CONNECTIONS, KEEP_MODE, KUBELET, SERVICE_CIDRS,
    SHARED_CIDRS,
};
use super::retry::while_busy;
use super::saved::SavedRules;
use super::{add_notes, apply, describe, explain_privileges, guard};
use crate::ansible::{Args, Kind, Module, Opt, Report};
use crate::kernel::xtables::{self, Lock};
use crate::model::{Backend, Node};
use crate::ownership::firewall::Site;
use crate::ownership::frontends::{FlowChoice, Frontends};
use crate::ownership::plan::{Plan, Scope};
use crate::ownership::saved::{Format, Known};
use crate::ownership::{Mode, Policy};

const FORCE: Opt = Opt::new(
    "force",
    Kind::Bool,
    "false",
    "Purge even if a kube-proxy runs on this node.",
);
const WAIT_TIMEOUT: Opt = Opt::new(
    "wait_timeout",
    Kind::Int(0, 86_400),
    "30",
    "Seconds to wait for kube-proxy to exit, for the xtables lock, or for a busy ruleset.",
);

pub const NETFILTER_PURGE: Module = Module {
    name: "netfilter_purge",
    about: "Remove kube-proxy's iptables chains, nftables tables, ipsets, counters and stale flows.",
    options: &[
        KEEP_MODE,
        CONFIG_FILE,
        EXCLUDE_CIDRS,
        SHARED_CIDRS,
        SERVICE_CIDRS,
        FORCE,
        WAIT_TIMEOUT,
        KEEP_CONNECTIONS,
        KUBELET,
        Opt::new(
            "conntrack",
            Kind::Choice(&["udp", "all", "none"]),
            "udp",
            "Which flows to removed Services go.",
        ),
        Opt::new(
            "backends",
            Kind::ChoiceList(&["nft", "legacy"]),
            "nft,legacy",
            "Naming one removes that iptables backend's chains and nothing else.",
        ),
        Opt::new(
            "saved_rules",
            Kind::Choice(&["warn", "purge"]),
            "warn",
            "`purge` also edits the rule files that are loaded at boot, with a backup.",
        ),
    ],
    returns: &["removed", "kept", "connections", "backups"],
};

pub const IPVS_PURGE: Module = Module {
    name: "ipvs_purge",
    about: "Remove kube-proxy's IPVS services, its device kube-ipvs0, and its unused ipsets.",
    options: &[
        KEEP_MODE,
        CONFIG_FILE,
        EXCLUDE_CIDRS,
        SHARED_CIDRS,
        SERVICE_CIDRS,
        FORCE,
        WAIT_TIMEOUT,
        KEEP_CONNECTIONS,
    ],
    returns: &["removed", "kept", "connections"],
};

pub fn netfilter(args: &Args, report: &mut Report) -> Result<()> {
    let mut policy = options::policy(args, args.flag(KUBELET.name))?;
    let named = args.list("backends").unwrap_or_default();
    let backends: Vec<_> = Backend::BOTH
        .into_iter()
        .filter(|it| named.contains(&it.name()))
        .collect();
    ensure!(
        !backends.is_empty(),
        "backends is empty; name nft, legacy or both"
    );
    policy.only_backend = (backends.len() == 1).then(|| backends[0]);
    let edits_saved_rules = args.text("saved_rules") == Some("purge");
    ensure!(
        !(edits_saved_rules && policy.only_backend.is_some()),
        "a saved file belongs to no one backend, so `saved_rules: purge` needs both backends"
    );
    ensure!(
        !(policy.kubelet && policy.only_backend.is_some()),
        "`kubelet` also changes a sysctl that both backends guard, so it needs both backends"
    );
    let flows = match args.text("conntrack") {
        Some("all") => FlowChoice::All,
        Some("none") => FlowChoice::None,
        _ => FlowChoice::Udp,
    };
    report.set("backups", [""; 0]);
    Purge {
        edits_saved_rules,
        ..Purge::new(args, &policy, Scope::Netfilter)
    }
    .run(Some(flows), report)
}

pub fn ipvs(args: &Args, report: &mut Report) -> Result<()> {
    Purge::new(args, &options::policy(args, false)?, Scope::Ipvs).run(None, report)
}

struct Purge<'a> {
    policy: &'a Policy,
    scope: Scope,
    check_mode: bool,
    force: bool,
    patience: Duration,
    edits_saved_rules: bool,
    /// `None` where flows are no part of the job.
    journal: Option<Journal>,
    carry: Carry<'a>,
    has_seen_saved_rules: bool,
    /// The diff of the first plan that was carried out, if only in part.
    diff: Option<Vec<String>>,
}

impl<'a> Purge<'a> {
    fn new(args: &Args, policy: &'a Policy, scope: Scope) -> Self {
        let patience = args.seconds(WAIT_TIMEOUT.name);
        let keeps_connections = args.flag(KEEP_CONNECTIONS.name);
        Self {
            policy,
            scope,
            check_mode: args.check_mode,
            force: args.flag(FORCE.name),
            patience,
            carry: Carry::new(policy, keeps_connections, args.check_mode, patience),
            edits_saved_rules: false,
            journal: None,
            has_seen_saved_rules: false,
            diff: None,
        }
    }

    fn run(mut self, flows: Option<FlowChoice>, report: &mut Report) -> Result<()> {
        report.removed = Some(Default::default());
        let outcome = self.purge(flows, report).map_err(explain_privileges);
        if outcome.is_err() {
            self.carry.take_back(report);
        }
        report.set("connections", self.carry.counts);
        let summary = describe::summary(report);
        let last_plan = outcome.map_err(|error| {
            report.diff.clear();
            match summary.as_ref().filter(|_| !self.check_mode) {
                Some(summary) => anyhow!(
                    "{error:#}. Removed before that: {summary}; another run finishes the job"
                ),
                None => anyhow!("{error:#}. Nothing was changed"),
            }
        })?;
        report.diff.splice(..0, self.diff.into_iter().flatten());
        let verb = if self.check_mode {
            "Would remove"
        } else {
            "Removed"
        };
        let done = summary.map_or("Nothing to remove".into(), |summary| {
            format!("{verb} {summary}")
        });
        report.msg = match (last_plan.awaits_other_purge, self.scope) {
            (false, _) => format!("{done}."),
            (true, Scope::Ipvs) => {
                format!("{done}; the ipsets that kube-proxy's rules use go with netfilter_purge.")
            }
            (true, _) => format!("{done}; kube-proxy's IPVS services go with ipvs_purge."),
        } + &self.carry.summary();
        Ok(())
    }

    /// Goes round until a fresh look finds nothing to do. More than one round of work is needed
    /// only where the node changed meanwhile, as under the other purge.
    fn purge(&mut self, flows: Option<FlowChoice>, report: &mut Report) -> Result<Plan> {
        const MOST_ROUNDS: usize = 4;
        while_busy(self.patience, || guard::check(self.policy, self.force))?;
        if self.policy.only_backend.is_none() {
            self.journal = Some(Journal::open(flows, self.check_mode, report)?);
            self.carry.resume(report)?;
        }
        for round in 0..MOST_ROUNDS {
            let plan = while_busy(self.patience, || self.remove_rules(report))?;
            // A later look has lost the evidence that explains why things stayed.
            if round == 0 {
                add_notes(report, &plan.notes);
            }
            self.remove_the_rest(&plan, report)?;
            if self.check_mode || plan.is_empty() {
                // On the way to IPVS mode, the host needs its masquerade until the old rules go.
                let is_early = self.scope == Scope::Ipvs && self.policy.keep == Some(Mode::Ipvs);
                if self.policy.only_backend.is_none() && !is_early {
                    self.carry.tidy(report)?.report_removed(report);
                }
                return Ok(plan);
            }
            guard::check(self.policy, self.force)
                .map_err(|error| anyhow!("it came back: {error}"))?;
        }
        bail!("another program keeps putting kube-proxy's state back")
    }

    /// The part that must act on the node exactly as it was seen. `Busy` if it no longer is.
    fn remove_rules(&mut self, report: &mut Report) -> Result<Plan> {
        let may_write_legacy = !self.check_mode
            && self.scope != Scope::Ipvs
            && self.policy.only_backend != Some(Backend::Nft);
        // A free lock saves reading large tables twice. One that is held matters only if there is work.
        let mut lock = (may_write_legacy && !xtables::table_names()?.is_empty())
            .then(Lock::try_take)
            .and_then(Result::ok);
        let (mut seen, mut plan) = look(self.policy, self.scope)?;
        let leaves_services = self.scope == Scope::Netfilter && plan.awaits_other_purge;
        if leaves_services && self.carry.keep_tracking(&seen.node, &plan)? {
            drop(seen);
            (seen, plan) = look(self.policy, self.scope)?;
        }
        if may_write_legacy && lock.is_none() && apply::needs_lock(&seen, &plan) {
            drop(seen);
            lock = Some(while_busy(self.patience, Lock::try_take)?);
            (seen, plan) = look(self.policy, self.scope)?;
        }
        if !std::mem::replace(&mut self.has_seen_saved_rules, true) {
            self.see_to_saved_rules(&seen.node, &plan, report)?;
        }
        if let Some(journal) = &mut self.journal {
            journal.record(&plan, report);
        }
        let (diff, removed_before) = (describe::diff(&seen.node, &plan), report.removed.clone());
        let mut outcome = Ok(());
        if self.check_mode {
            describe::count(&seen.node, &plan, report);
        } else if !plan.is_empty() {
            outcome = apply::rules(seen, &plan, lock, report);
        }
        if outcome.is_ok() || report.removed != removed_before {
            self.diff.get_or_insert(diff);
            plan.notes
                .warnings
                .iter()
                .for_each(|warning| report.warn(warning));
        }
        outcome.map(|()| plan)
    }

    /// Comes first, since the files must be judged while the node's evidence is there.
    fn see_to_saved_rules(&mut self, node: &Node, plan: &Plan, report: &mut Report) -> Result<()> {
        let remembered = self
            .journal
            .as_ref()
            .map(Journal::remembered)
            .unwrap_or_default();
        let known = Known {
            node,
            policy: self.policy,
            plan,
            site: &Site::of(node),
            remembered,
        };
        let concerns = |format| self.scope != Scope::Ipvs || format == Format::Ipvs;
        let saved = SavedRules::find(&known, concerns, report);
        let mut still_saved = Frontends::new();
        if self.edits_saved_rules {
            saved.purge(self.check_mode, report)?;
        } else {
            saved.warn(report);
            still_saved = saved.services();
        }
        if let Some(journal) = &mut self.journal {
            journal.record_saved(still_saved, report);
        }
        Ok(())
    }

    /// Evidence goes last, so that a killed run can be finished.
    fn remove_the_rest(&mut self, plan: &Plan, report: &mut Report) -> Result<()> {
        let gate = self.carry.hand_over(plan, report)?;
        if !self.check_mode {
            apply::services(plan, self.policy, report)?;
        }
        if let Some(journal) = &mut self.journal {
            let awaits_ipvs = self.scope == Scope::Netfilter && plan.awaits_other_purge;
            let spared = |flow: &_| self.carry.spares(flow);
            journal.delete_flows(plan, self.policy, awaits_ipvs, spared, report)?;
        }
        if !self.check_mode {
            apply::link(plan, report)?;
            drop(gate);
            apply::sets_and_counters(plan, self.patience, report)?;
        }
        Ok(())
    }
}
