//! `netfilter_purge` and `ipvs_purge`: one sequence of steps, each with its own share of the plan.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::carry::Carry;
use super::flows::Journal;
use super::observe::{NftPart, look, look_quickly, preview};
use super::options::{self, *};
use super::retry::while_busy;
use super::saved::SavedRules;
use super::{add_notes, apply, describe, detach, explain_privileges, guard, hold, traffic};
use crate::ansible::{Args, Kept, Kind, Module, Opt, Report, trace};
use crate::kernel::Busy;
use crate::kernel::nftables::InUse;
use crate::kernel::xtables::{self, Lock};
use crate::model::{Backend, Node};
use crate::ownership::firewall::Site;
use crate::ownership::frontends::{FlowChoice, Frontends};
use crate::ownership::plan::{Plan, Scope};
use crate::ownership::saved::{Format, Known};
use crate::ownership::summary::PurgeSummary;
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
        SAVED_RULES,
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
        Opt {
            about: "The node has left its cluster, so refuse while kubelet runs.",
            ..KUBELET
        },
    ],
    returns: &["removed", "kept", "connections"],
};

/// What the purges are asked to do.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub policy: Policy,
    pub check_mode: bool,
    pub force: bool,
    /// How long to wait for kube-proxy to exit, for the xtables lock, or for a busy ruleset.
    pub patience: Duration,
    pub keeps_connections: bool,
    pub flows: FlowChoice,
    pub saved_rules: SavedChoice,
}

impl Options {
    /// From an operator's values for `netfilter_purge`'s options. The error has every problem.
    pub fn read(given: Map<String, Value>) -> Result<Self, Vec<String>> {
        let (args, problems) = Args::read(&NETFILTER_PURGE, given);
        if !problems.is_empty() {
            return Err(problems);
        }
        let options = Self::of_netfilter_purge(&args).map_err(|it| vec![format!("{it:#}")])?;
        Ok(Self {
            keeps_connections: args.flag_if_set(KEEP_CONNECTIONS.name) != Some(false),
            ..options
        })
    }

    /// The same in check mode.
    pub(super) fn preview(&self) -> Self {
        Self {
            check_mode: true,
            ..self.clone()
        }
    }

    fn of_either_purge(args: &Args) -> Result<Self> {
        Ok(Self {
            policy: options::policy(args)?,
            check_mode: args.check_mode,
            force: args.flag(FORCE.name),
            patience: args.seconds(WAIT_TIMEOUT.name),
            keeps_connections: options::keeps_connections(args)?,
            ..Self::default()
        })
    }

    fn of_netfilter_purge(args: &Args) -> Result<Self> {
        let mut options = Self::of_either_purge(args)?;
        let named = args.list("backends").unwrap_or_default();
        let backends: Vec<_> = Backend::BOTH
            .into_iter()
            .filter(|it| named.contains(&it.name()))
            .collect();
        ensure!(
            !backends.is_empty(),
            "backends is empty; name nft, legacy or both"
        );
        options.saved_rules = options::saved_choice(args);
        if let [only] = backends[..] {
            ensure!(
                options.saved_rules != SavedChoice::Purge,
                "a saved file belongs to no one backend, so `saved_rules: purge` needs both backends"
            );
            ensure!(
                !options.policy.kubelet,
                "`kubelet` also changes a sysctl that both backends guard, so it needs both backends"
            );
            options.policy.only_backend = Some(only);
        }
        options.flows = match args.text("conntrack") {
            Some("all") => FlowChoice::All,
            Some("none") => FlowChoice::None,
            _ => FlowChoice::Udp,
        };
        Ok(options)
    }
}

/// Runs one purge, unless an earlier one has failed. `report` gets its warnings and its diff.
pub(super) fn add(
    sum: &mut PurgeSummary,
    options: &Options,
    scope: Scope,
    read: Option<NftPart>,
    report: &mut Report,
) {
    if sum.error.is_some() {
        return;
    }
    let (mut purge, mut part) = (Purge::new(options, scope), report.part());
    purge.read = read;
    sum.error = purge.run(&mut part).err().map(|it| format!("{it:#}"));
    sum.changed |= part.changed;
    for (kind, count) in part.removed.into_iter().flatten() {
        *sum.removed.entry(kind.into()).or_default() += count;
    }
    let mut kept = Kept::abridged(part.kept);
    kept.retain(|it| !sum.kept.contains(it));
    sum.kept.append(&mut kept);
    sum.connections += purge.carry.counts;
    sum.backups.append(&mut purge.backups);
    report.changed |= part.changed;
    report.diff.append(&mut part.diff);
    part.warnings.into_iter().for_each(|it| report.warn(it));
}

/// `ipvs_purge` and then `netfilter_purge`. `report` gets `changed`, the warnings and the diff.
pub fn both(options: &Options, report: &mut Report) -> PurgeSummary {
    let mut outcome = PurgeSummary {
        error: recover(options, report).err().map(|it| format!("{it:#}")),
        ..PurgeSummary::default()
    };
    add(&mut outcome, options, Scope::Ipvs, None, report);
    add(&mut outcome, options, Scope::Netfilter, None, report);
    outcome
}

pub fn netfilter(args: &Args, report: &mut Report) -> Result<()> {
    let options = Options::of_netfilter_purge(args)?;
    let mut purge = Purge::new(&options, Scope::Netfilter);
    let outcome = purge.run_as_module(report);
    report.set("backups", purge.backups);
    outcome
}

pub fn ipvs(args: &Args, report: &mut Report) -> Result<()> {
    Purge::new(&Options::of_either_purge(args)?, Scope::Ipvs).run_as_module(report)
}

/// What a killed attempt left detached may be what this purge is to keep.
pub(super) fn recover(options: &Options, report: &mut Report) -> Result<()> {
    if !options.check_mode {
        detach::recover(options.patience, report).map_err(explain_privileges)?;
    }
    Ok(())
}

struct Purge<'a> {
    options: &'a Options,
    scope: Scope,
    backups: Vec<String>,
    /// `None` where flows are no part of the job.
    journal: Option<Journal>,
    carry: Carry<'a>,
    /// Until the first transaction. The chains that it misses are then few enough to list.
    may_look_quickly: bool,
    /// What the caller has read, for the first look.
    read: Option<NftPart>,
    has_seen_connections: bool,
    has_seen_saved_rules: bool,
    /// That of the first plan that was carried out, and of the next if the first was partial.
    diff: Vec<String>,
    is_diff_whole: bool,
    /// In check mode, why a real run would be refused.
    objection: Option<Busy>,
}

impl<'a> Purge<'a> {
    fn new(options: &'a Options, scope: Scope) -> Self {
        Self {
            options,
            scope,
            backups: Vec::new(),
            carry: Carry::new(options),
            journal: None,
            may_look_quickly: !options.check_mode && scope == Scope::Netfilter,
            read: None,
            has_seen_connections: options.policy.only_backend.is_some(),
            has_seen_saved_rules: false,
            diff: Vec::new(),
            is_diff_whole: false,
            objection: None,
        }
    }

    fn run_as_module(&mut self, report: &mut Report) -> Result<()> {
        let outcome = recover(self.options, report)
            .and_then(|()| self.run(report))
            .and_then(|()| self.end_listening(report));
        report.set("connections", self.carry.counts);
        outcome
    }

    /// That of a run that was killed. A live run's own purges leave it alone.
    fn end_listening(&self, report: &mut Report) -> Result<()> {
        if !self.options.check_mode && self.options.policy.only_backend.is_none() {
            report.changed |= traffic::stop()? | hold::end()?;
        }
        Ok(())
    }

    fn run(&mut self, report: &mut Report) -> Result<()> {
        report.removed = Some(Default::default());
        let step = format!("purge {:?}", self.scope);
        let outcome = trace::timed(step, || self.purge(report)).map_err(explain_privileges);
        if outcome.is_err() {
            self.carry.take_back(report);
        }
        self.carry.warn_of_losses(report);
        let summary = describe::summary(report);
        let last_plan = outcome.map_err(|error| {
            report.diff.clear();
            match summary.as_ref().filter(|_| !self.options.check_mode) {
                Some(summary) => anyhow!(
                    "{error:#}. Removed before that: {summary}; another run finishes the job"
                ),
                None => anyhow!("{error:#}. Nothing was changed"),
            }
        })?;
        report.diff.splice(..0, self.diff.drain(..));
        let verb = if self.options.check_mode {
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
        if let Some(objection) = &self.objection {
            report.msg += " A real run would be refused.";
            report.warn(format!("a real run would be refused: {objection}"));
        }
        Ok(())
    }

    /// Goes round until a fresh look finds nothing to do. More than one round of work is needed
    /// only where the node changed meanwhile, as under the other purge.
    fn purge(&mut self, report: &mut Report) -> Result<Plan> {
        const MOST_ROUNDS: usize = 5;
        if let Some(plan) = self.pass_guard()? {
            add_notes(report, &plan.notes);
            return Ok(plan);
        }
        if self.options.policy.only_backend.is_none() {
            let flows = (self.scope == Scope::Netfilter).then_some(self.options.flows);
            self.journal = Some(Journal::open(flows, self.options, report));
            self.carry.resume(report)?;
        }
        let mut is_unexplained = true;
        for round in 0..MOST_ROUNDS {
            let plan = while_busy(self.options.patience, || self.remove_rules(report))?;
            // A later look has lost the evidence that explains why things stayed.
            if !plan.is_partial && std::mem::take(&mut is_unexplained) {
                add_notes(report, &plan.notes);
            }
            self.remove_the_rest(&plan, round == 0, report)?;
            if self.options.check_mode || plan.is_empty() && !plan.is_partial {
                // On the way to IPVS mode, the host needs its masquerade until the old rules go.
                let is_early =
                    self.scope == Scope::Ipvs && self.options.policy.keep == Some(Mode::Ipvs);
                if self.options.policy.only_backend.is_none() && !is_early {
                    self.carry.tidy(report)?.report_removed(report);
                }
                return Ok(plan);
            }
            guard::check(&self.options.policy, self.options.force)
                .map_err(|error| anyhow!("it came back: {error}"))?;
        }
        bail!("another program keeps putting kube-proxy's state back")
    }

    /// Waits until nothing is in the way. Returns the empty plan where there is no need to wait:
    /// a kube-proxy in another mode is no reason for `ipvs_purge` to fail.
    fn pass_guard(&mut self) -> Result<Option<Plan>> {
        let Options {
            policy,
            patience,
            force,
            ..
        } = self.options;
        let Err(error) = guard::check(policy, *force) else {
            return Ok(None);
        };
        let objection: Busy = error.downcast()?;
        if self.scope == Scope::Ipvs {
            let (_, plan) = while_busy(*patience, || look(policy, self.scope))?;
            if plan.is_empty() {
                return Ok(Some(plan));
            }
        }
        match self.options.check_mode {
            true => self.objection = Some(objection),
            false => while_busy(*patience, || guard::check(policy, *force))?,
        }
        Ok(None)
    }

    /// The part that must act on the node exactly as it was seen. `Busy` if it no longer is.
    fn remove_rules(&mut self, report: &mut Report) -> Result<Plan> {
        let may_write_legacy = !self.options.check_mode
            && self.scope != Scope::Ipvs
            && self.options.policy.only_backend != Some(Backend::Nft);
        // A free lock saves reading large tables twice. One that is held matters only if there is work.
        let mut lock = (may_write_legacy && !xtables::table_names()?.is_empty())
            .then(Lock::try_take)
            .and_then(Result::ok);
        let (policy, scope, is_quick) = (&self.options.policy, self.scope, self.may_look_quickly);
        let look = |earlier| match is_quick {
            true => look_quickly(policy, scope, earlier),
            false if self.options.check_mode => preview(policy, scope),
            false => look(policy, scope),
        };
        let (mut seen, mut plan) = look(self.read.take())?;
        if !self.has_seen_connections {
            self.carry.keep_translated(&mut seen, &plan, report)?;
            self.has_seen_connections = true;
        }
        if self.scope == Scope::Netfilter && plan.awaits_other_purge {
            self.carry.keep_tracking(&seen.node, &plan)?;
        }
        if let Some(ruleset) = &mut seen.ruleset {
            ruleset.overlook_own_writes();
        }
        if may_write_legacy && lock.is_none() && apply::needs_lock(&seen, &plan) {
            drop(seen);
            lock = Some(while_busy(self.options.patience, Lock::try_take)?);
            (seen, plan) = look(None)?;
        }
        if !self.has_seen_saved_rules {
            self.has_seen_saved_rules = true;
            self.see_to_saved_rules(&seen.node, &plan, report)?;
        }
        if let Some(journal) = &mut self.journal {
            journal.record(&plan, report);
        }
        let (diff, removed_before) = (describe::diff(&seen.node, &plan), report.removed.clone());
        let mut outcome = Ok(());
        if self.options.check_mode {
            describe::count(&seen.node, &plan, report);
        } else if !plan.is_empty() {
            outcome = apply::rules(seen, &plan, lock, report);
        }
        if outcome.is_ok() || report.removed != removed_before {
            if !self.is_diff_whole {
                self.diff.extend(diff);
                self.is_diff_whole = !plan.is_partial;
            }
            plan.notes.warnings.iter().for_each(|it| report.warn(it));
        }
        self.may_look_quickly &= outcome.as_ref().is_err_and(|it| it.is::<Busy>());
        match outcome {
            Err(error) if plan.is_partial && error.is::<InUse>() => self.remove_rules(report),
            other => other.map(|()| plan),
        }
    }

    /// Comes first, since the files must be judged while the node's evidence is there.
    fn see_to_saved_rules(&mut self, node: &Node, plan: &Plan, report: &mut Report) -> Result<()> {
        let remembered = self.journal.as_ref().map(Journal::remembered);
        let known = Known {
            node,
            policy: &self.options.policy,
            plan,
            site: &Site::of(node),
            remembered: remembered.unwrap_or_default(),
        };
        let concerns = |format| self.scope != Scope::Ipvs || format == Format::Ipvs;
        let saved = SavedRules::find(&known, concerns, report);
        let mut still_saved = Frontends::new();
        if self.options.saved_rules == SavedChoice::Purge && self.scope == Scope::Netfilter {
            saved.purge(self.options.check_mode, &mut self.backups, report)?;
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
    fn remove_the_rest(&mut self, plan: &Plan, is_first: bool, report: &mut Report) -> Result<()> {
        let gate = self.carry.hand_over(plan, report)?;
        if !self.options.check_mode {
            apply::services(plan, &self.options.policy, report)?;
        }
        if let Some(journal) = &mut self.journal {
            let awaits_ipvs = self.scope == Scope::Netfilter && plan.awaits_other_purge;
            let spared = |flow: &_| self.carry.spares(flow);
            journal.delete_flows(plan, &self.options.policy, awaits_ipvs, spared, report)?;
        }
        if !self.options.check_mode {
            apply::link(plan, report)?;
            drop(gate);
            if is_first {
                // A rule that another program has put back would hold a set for good. The next
                // round removes such a rule, and meets any other error again.
                let briefly = self.options.patience.min(Duration::from_secs(2));
                let _ = apply::sets_and_counters(plan, briefly, report);
            } else {
                apply::sets_and_counters(plan, self.options.patience, report)?;
            }
        }
        Ok(())
    }
}
