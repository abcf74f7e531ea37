//! A node's checks.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use super::Worker;
use crate::ansible::Kept;
use crate::model::release;
use crate::node::hazards::{self, Given};
use crate::node::observe::{look, look_at_firewalls_too};
use crate::node::options::SavedChoice;
use crate::node::retry::while_busy;
use crate::node::saved::SavedRules;
use crate::node::{connections, info, purge};
use crate::ownership::firewall::Site;
use crate::ownership::plan::Scope;
use crate::ownership::summary::{Connections, PurgeSummary};
use crate::ownership::{Mode, Ranges};
use crate::rollout::messages::bad_setting;
use crate::rollout::node_checks::{self, ForeignService};
use crate::rollout::operation::Operation;
use crate::rollout::probe::choice;
use crate::rollout::progress::Change;

const KUBESPRAY_FILES: [&str; 2] = [
    "/etc/kubernetes/kubelet.env",
    "/etc/kubernetes/kubelet-config.yaml",
];

impl Worker<'_> {
    pub(super) fn check(&mut self) -> Result<()> {
        let (run, spec) = (self.run, &self.host.spec);
        self.result.kubespray = KUBESPRAY_FILES.iter().all(|it| Path::new(it).exists());
        if run.operation == Operation::Verify {
            return self.baseline();
        }
        if !self.check_own_proxy() {
            return Ok(());
        }
        let keep = run.mode.filter(|_| run.operation == Operation::Switch);
        let options = match self.read_purge_options(keep) {
            Ok(options) => options,
            Err(problems) => {
                let refusals = problems
                    .iter()
                    .map(|it| bad_setting(format!("unproxy_{it}")));
                self.result.findings.refusals.extend(refusals);
                return Ok(());
            }
        };
        let mut looked = self.report.part();
        let given = Given {
            node_addresses: spec.addresses.clone(),
            pods: self.pods(),
            service_ranges: Ranges::of_valid(&run.service_cidrs),
            kubelet: release(&spec.kubelet_version),
            // The plan has yet to say, and takes `if_felix_moves` if it does.
            felix_moves: false,
            wanted_config: run.wanted_config.as_ref(),
        };
        let (seen, plan) = while_busy(options.patience, || look_at_firewalls_too(&options.policy))?;
        let mut facts = info::facts(&seen, &plan, &options, &given, &mut looked)?;
        let saved = SavedRules::on(&seen.node, &plan, &options, &mut looked);
        if options.saved_rules != SavedChoice::Purge {
            saved.warn(&mut looked);
        }
        facts.clean &= saved.is_clean() || options.saved_rules == SavedChoice::Warn;
        if matches!(run.operation, Operation::Remove | Operation::Rehearse) {
            self.recall(&seen.node)?;
        }
        let site = Site {
            pods: self.pods(),
            ..Site::of(&seen.node)
        };
        self.result.if_felix_moves = hazards::felix::judge(&seen.node, &site);
        drop((seen, plan));
        if run.goal().is_some_and(|it| it != Mode::Iptables) {
            facts.foreign_ipvs_services = self.foreign_to_kube_proxy(keep)?;
        }
        let is_dirty = facts.is_dirty(run.operation);
        self.result.dirty = is_dirty;
        self.result.findings = node_checks::findings(&facts, run, spec);
        self.result.flush = node_checks::Flush::in_a_rollback(&facts, run);
        if is_dirty && spec.change != Some(Change::SwitchBack) {
            self.result
                .findings
                .extend(saved.refusals(options.saved_rules));
        }
        let would_purge = self.check_mode && is_dirty;
        let has_work = spec.change.is_some() || is_dirty;
        let mut purge = PurgeSummary {
            kept: Kept::abridged(looked.kept),
            ..PurgeSummary::default()
        };
        if is_dirty {
            let counts = self.forecast_connections(&options)?;
            if would_purge {
                purge.removed.extend(
                    facts
                        .found
                        .iter()
                        .map(|(kind, count)| (kind.to_string(), *count)),
                );
                purge.connections = counts;
            }
        }
        self.result.purges = vec![purge];
        let own = self.result.findings.warnings.iter();
        let warnings = own.chain(looked.warnings.iter().filter(|_| has_work));
        warnings.for_each(|it| self.report.warn(it));
        if self.check_mode && self.shows_diff && has_work {
            self.show_what_would_happen(is_dirty.then_some(&options));
        }
        self.report.changed |= would_purge;
        if run.operation == Operation::Rehearse || has_work && run.batches_follow {
            self.start_listening();
        }
        match run.operation {
            Operation::Rehearse => self.baseline().and_then(|()| self.rehearse()),
            Operation::Remove | Operation::Switch if has_work => self.baseline(),
            _ => Ok(()),
        }
    }

    /// A drain ends them anyway, and going back must stay open.
    fn forecast_connections(&mut self, options: &purge::Options) -> Result<Connections> {
        let mut forecast = connections::forecast(options)?;
        if self.settings.drain.is_some() || self.host.spec.change == Some(Change::SwitchBack) {
            for refusal in std::mem::take(&mut forecast.findings.refusals) {
                forecast.findings.warn(refusal.problem);
            }
        }
        self.result.findings.extend(forecast.findings);
        Ok(forecast.counts)
    }

    /// For `--check --diff`.
    fn show_what_would_happen(&mut self, purge: Option<&purge::Options>) {
        const MOST_LINES: usize = 20;
        let probes = choice::all(self.run, &self.host.spec, &self.settings);
        let targets = BTreeSet::from_iter(probes.iter().map(|it| &it.target));
        let targets = Vec::from_iter(targets.iter().map(|it| format!("  probe {it}")));
        let mut purged = self.report.part();
        if let Some(options) = purge {
            purge::both(options, &mut purged);
        }
        for mut lines in [targets, purged.diff] {
            let rest = lines.len().saturating_sub(MOST_LINES);
            lines.truncate(MOST_LINES);
            lines.extend((rest > 0).then(|| format!("  ... and {rest} more")));
            self.report.diff.extend(lines);
        }
    }

    /// kube-proxy knows none of the operator's ranges, only those of its ConfigMap.
    fn foreign_to_kube_proxy(&self, keep: Option<Mode>) -> Result<Vec<ForeignService>> {
        let policy = crate::ownership::Policy {
            keep,
            shared: Ranges::of_valid(&self.run.shared_cidrs),
            ..Default::default()
        };
        let (mut seen, plan) =
            while_busy(self.settings.wait_timeout, || look(&policy, Scope::Ipvs))?;
        if self.run.operation == Operation::Restore {
            // kube-router's are the cluster's own Services, which kube-proxy is about to serve.
            let is_routers = |it| plan.evidence.is_routers(it);
            seen.node
                .services
                .retain(|it| !it.portal().is_some_and(is_routers));
        }
        Ok(info::foreign_services(&seen.node, &plan, &policy))
    }
}
