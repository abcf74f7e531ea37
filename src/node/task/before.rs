//! The probes before a change, and the rehearsal.

use anyhow::{Result, ensure};

use super::{Worker, limits};
use crate::node::felix::Expected;
use crate::node::{api_route, carry, felix, probe, sysctls};
use crate::ownership::Mode;
use crate::rollout::check::Check;
use crate::rollout::operation::Operation;
use crate::rollout::probe::{Rehearsal, choice};
use crate::rollout::progress::{Change, Progress};
use crate::rollout::run::NodeTask;

impl Worker<'_> {
    pub(super) fn before(&mut self) -> Result<()> {
        let listener = self.go_on_listening();
        self.baseline()?;
        self.find_api_route();
        let change = self.host.spec.change;
        if change == Some(Change::SwitchBack) {
            self.clear_the_way_back();
        }
        let is_switch = matches!(change, Some(Change::Switch | Change::SwitchBack));
        if is_switch && let Err(error) = self.masquerade_the_host(self.run.mode) {
            let may_stop =
                change == Some(Change::Switch) && !Check::Gap.is_among(&self.settings.skipped);
            ensure!(
                !may_stop,
                "{error:#}. Set kube-proxy's clusterCIDR, or skip the check gap"
            );
            self.report.warn(format!("{error:#}"));
        }
        if change == Some(Change::Switch) && !self.check_mode {
            if self.host.spec.progress == Progress::Untouched {
                sysctls::forget()?;
            }
            sysctls::note(&self.run.overrides)?;
        }
        let starts_a_mode = is_switch || change == Some(Change::Restore);
        if starts_a_mode && self.run.mode == Some(Mode::Ipvs) && !self.check_mode {
            self.await_felix(felix::prepare_for_ipvs, Expected::Anywhere)?;
        }
        if self.run.operation == Operation::Remove && self.settings.rehearse {
            self.rehearse()?;
        }
        if let Some(listener) = listener {
            self.hear_out(listener);
        }
        self.record_own_proxy()?;
        self.hold_what_felix_misses(self.run.mode)
    }

    fn find_api_route(&mut self) {
        let answering = api_route::find().and_then(|probe| {
            let probed = probe::run(probe.as_slice(), limits(2), None)?;
            Ok(probed.answered().next().cloned())
        });
        match answering {
            Ok(probe) => self.result.api_route = probe,
            Err(error) => {
                let line = format!("kubelet's way to the API server: {error:#}");
                self.result.probed.not_verified.push(line);
            }
        }
    }

    /// Only where a purge follows, since that removes it again.
    pub(super) fn masquerade_the_host(&self, starting: Option<Mode>) -> Result<()> {
        match starting.filter(|_| self.run.lacks_cluster_cidr && !self.check_mode) {
            Some(mode) => carry::masquerade_the_host(mode, self.settings.wait_timeout),
            None => Ok(()),
        }
    }

    /// What is dead now blocks no change, so only the operator's own targets get every attempt.
    pub(super) fn baseline(&mut self) -> Result<()> {
        let attempts = self.settings.attempts;
        let for_sampled = match self.run.operation {
            Operation::Verify => attempts,
            _ => attempts.min(2),
        };
        let probes = choice::all(self.run, &self.host.spec, &self.settings);
        let (required, sampled): (Vec<_>, Vec<_>) =
            probes.into_iter().partition(|it| it.target.required);
        let first = self.probe(&sampled, for_sampled, None)?;
        let mut probed = self.probe(&required, attempts, first.pod.as_ref())?;
        probed.outcomes.extend(first.outcomes);
        probed.not_verified.extend(first.not_verified);
        probed.pod = first.pod;
        let is_compared = !matches!(self.task, NodeTask::Check | NodeTask::PeerCheck)
            || self.run.operation.only_looks()
            || self.settings.restart_agents;
        if is_compared {
            probe::find_unsteady(&mut probed)?;
        } else {
            // The plan gets the checks of all hosts at once, and needs only one answer of each.
            let answered = probed.answered().next().cloned();
            let outcomes = &mut probed.outcomes;
            outcomes.retain(|it| it.probe.target.required || Some(&it.probe) == answered.as_ref());
        }
        self.result.probed = probed;
        Ok(())
    }

    pub(super) fn rehearse(&mut self) -> Result<()> {
        if !self.check_mode {
            carry::clear_the_way(self.settings.wait_timeout)?;
        }
        let probed = &self.result.probed;
        let answered: Vec<_> = probed.answered().cloned().collect();
        self.result.rehearsal = Some(match answered.as_slice() {
            _ if self.check_mode => Rehearsal::NotRehearsed("check mode changes nothing".into()),
            [] => Rehearsal::NotRehearsed("no probe answers".into()),
            _ => probe::rehearse(
                &answered,
                limits(self.settings.attempts),
                probed.pod.as_ref(),
            )?,
        });
        Ok(())
    }
}
