//! What follows the exchange of a node's pods: the wait for kube-proxy, the purge, and the probes.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::listen::unserved_while_detached;
use super::{Worker, limits};
use crate::ansible::trace;
use crate::node::detach::{self, Attempt};
use crate::node::felix::Expected;
use crate::node::observe::look;
use crate::node::probe::Trial;
use crate::node::retry::{poll, while_busy};
use crate::node::traffic::Listener;
use crate::node::{carry, felix, flows, proxy, purge, sysctls, way_to_the_api};
use crate::ownership::plan::Scope;
use crate::ownership::summary::PurgeSummary;
use crate::ownership::{Mode, Policy, survey};
use crate::rollout::check::Check;
use crate::rollout::lifecycle::State;
use crate::rollout::messages;
use crate::rollout::operation::Operation;
use crate::rollout::probe::{Pod, Probe, choice};
use crate::rollout::progress::{Change, Progress};
use crate::rollout::run::{NodeTask, Purge};
use crate::rollout::{some_of, verdict};

impl<'a> Worker<'a> {
    pub(super) fn after(&mut self) -> Result<()> {
        let spec = &self.host.spec;
        let is_rolled_back = spec.status.state == State::RollingBack;
        let is_switch = spec.change == Some(Change::Switch);
        if is_switch && is_rolled_back || spec.change == Some(Change::SwitchBack) && !is_rolled_back
        {
            self.clear_the_way_back();
        }
        let outcome = self.purge_and_probe();
        let probed = &self.result.probed;
        let fails = outcome.is_err() || probed.answered().count() < probed.outcomes.len();
        if is_switch && !is_rolled_back && fails {
            // The rollback itself may have to start from this host, and it needs its kubelet.
            self.clear_the_way_back();
        }
        // Also where the old kube-proxy has not come back.
        outcome.and(self.settle_sysctls())
    }

    /// After the purge, since IPVS mode's addresses must not be on the node without `strictARP`.
    fn settle_sysctls(&mut self) -> Result<()> {
        let spec = &self.host.spec;
        match (spec.change, spec.status.state) {
            (Some(Change::Switch), State::RollingBack)
            | (Some(Change::SwitchBack), State::Changing) => sysctls::set_back(self.report),
            // An earlier run was killed in its rollback.
            (Some(Change::Clean), _) if spec.progress == Progress::Unverified => {
                sysctls::set_back(self.report)
            }
            (Some(Change::HandOver), _) => sysctls::forget(),
            _ => Ok(()),
        }
    }

    /// To the mode in kube-proxy's ConfigMap. Nothing may stand in the way of going back.
    pub(super) fn clear_the_way_back(&mut self) {
        if let Some(mode) = self.run.configured_mode.filter(|_| !self.check_mode)
            && let Err(error) = way_to_the_api::clear(mode, &self.run.api_servers)
        {
            self.report.warn(format!("{error:#}"));
        }
    }

    fn purge_and_probe(&mut self) -> Result<()> {
        let (spec, verify) = (&self.host.spec, &self.host.spec.verify);
        self.hold_what_felix_misses(verify.mode)?;
        let options = self.purge_options(verify.mode)?;
        if verify.purge == Purge::Due && spec.status.state == State::RollingBack {
            let masqueraded = self.masquerade_the_host(verify.mode);
            masqueraded.unwrap_or_else(|error| self.report.warn(format!("{error:#}")));
        }
        // The other ways to IPVS waited before kube-proxy started. Here nftables mode's rules or the
        // hold keep the policies meanwhile, and Felix's backend is not worth a delay.
        if spec.status.state == State::RollingBack
            && verify.mode == Some(Mode::Ipvs)
            && let Err(error) = self.await_felix(felix::prepare_for_ipvs, Expected::Anywhere)
        {
            self.report.warn(format!("{error:#}"));
        }
        let patience = self.settings.wait_timeout + self.run.size.time_to_sync();
        if let Some(mode) = verify.mode {
            // Without the new mode's rules a purge is an outage.
            trace::timed("wait for kube-proxy's sync", || await_sync(mode, patience))?;
            flows::release_stuck(&options.policy)?;
        }
        if verify.purge != Purge::Due {
            carry::yield_sockets(&options, self.report)?;
        }
        // Its move would spoil the verdict on kube-proxy's new rules.
        if spec.felix.is_some() {
            self.await_felixs_rules()?;
        }
        self.hold_for_a_return_to_ipvs()?;
        let mut listener = self.listener_after();
        if verify.purge == Purge::Due {
            let outcome = self.purge_if_it_works(&options, &mut listener)?;
            self.result.purges.push(outcome.clone());
            if let Some(error) = outcome.error {
                bail!(error);
            }
        }
        if self.settle_own_proxy()?
            && let Some(mode) = verify.mode
        {
            trace::timed("wait for the unit's own sync", || {
                await_sync(mode, patience)
            })?;
        }
        self.settle_sysctls()?;
        self.await_felixs_rules()?;
        self.end_the_hold_after_a_rollback();
        self.await_health_checks()?;
        self.count_anew(&mut listener);
        trace::timed("probe", || self.verify())?;
        self.require_api_route()?;
        self.compare(listener.as_ref());
        self.stop_listening_unless_watched();
        let has_no_kube_proxy = verify.mode.is_none() && spec.change != Some(Change::Restore);
        if verify.purge != Purge::NotDue || has_no_kube_proxy {
            self.find_what_kube_proxy_serves(&options.policy)?;
        }
        Ok(())
    }

    /// Each further round has fewer probes: those that are silent with the rules too prove nothing.
    fn purge_if_it_works(
        &mut self,
        options: &purge::Options,
        listener: &mut Option<Listener>,
    ) -> Result<PurgeSummary> {
        /// For the clients that fell silent to try again.
        const RETRY_TIME: Duration = Duration::from_secs(5);
        let probes = &self.host.spec.verify.probes;
        let limits = limits(self.settings.attempts);
        let mut trials = [
            Trial::prepare(probes, limits, self.earlier_pod())?,
            Trial::prepare(self.api_route(), limits, None)?,
        ];
        // After a switch the old rules may serve a pod that the new mode has rightly dropped, which
        // only the API server can tell.
        let goes_by_clients =
            self.run.operation == Operation::Remove && self.settings.checks(Check::Clients);
        if goes_by_clients {
            self.count_anew(listener);
        }
        loop {
            let (mut silent, mut unserved) = (None, Vec::new());
            let works = || {
                let start = Instant::now();
                let mut listener = listener.as_mut().filter(|_| goes_by_clients);
                listener = listener.and_then(|it| it.disregard_the_past().is_ok().then_some(it));
                for (position, trial) in trials.iter().enumerate() {
                    let outcomes = trial.silent()?;
                    if !outcomes.is_empty() {
                        silent = Some((position, outcomes));
                        return Ok(false);
                    }
                }
                unserved = unserved_while_detached(listener.as_deref(), start.elapsed());
                Ok(unserved.is_empty())
            };
            let (gap, is_intact) = match detach::try_without(options, self.report, works)? {
                Attempt::Purged(outcome) => return Ok(outcome),
                Attempt::Attached { gap, is_intact } => (gap, is_intact),
            };
            let symptom = match (silent, listener.as_mut()) {
                (Some((position, silent)), _) => {
                    verdict::describe(&trials[position].blame(silent)?)
                }
                (None, Some(listener)) => {
                    let blamed = listener.blame(unserved, RETRY_TIME)?;
                    let groups = some_of(blamed.iter().map(|it| &it.group));
                    (!blamed.is_empty()).then(|| format!("{groups} got no answer"))
                }
                (None, None) => None,
            };
            if let Some(symptom) = symptom {
                bail!(messages::attached_again(&symptom, gap, is_intact));
            }
        }
    }

    /// Nothing may stand in the way of going back.
    fn api_route(&self) -> &'a [Probe] {
        let before = self.host.results.get(&NodeTask::Before);
        let before = before.filter(|_| self.host.spec.status.state == State::Changing);
        before.map_or(&[], |it| it.api_route.as_slice())
    }

    fn require_api_route(&self) -> Result<()> {
        let probed = self.probe(self.api_route(), self.settings.attempts, None)?;
        let silent = probed.outcomes.iter().filter(|it| it.error.is_some());
        verdict::describe(silent).map_or(Ok(()), |symptom| bail!(symptom))
    }

    /// An agent that takes kube-proxy's ports over by itself tries them up to 10 s apart.
    fn await_health_checks(&self) -> Result<()> {
        const HALF_SECONDS: u64 = 25;
        let spec = &self.host.spec;
        if spec.change == Some(Change::Remove) && spec.status.state == State::Changing {
            let mut probes = spec.verify.probes.clone();
            probes.retain(|it| spec.plugin.takes_over_by_itself(&it.target));
            self.probe(&probes, HALF_SECONDS, None)?;
        }
        Ok(())
    }

    pub(super) fn verify(&mut self) -> Result<()> {
        let probes = choice::after_the_change(self.run, &self.host.spec, &self.settings);
        self.result.probed = self.probe(&probes, self.settings.attempts, self.earlier_pod())?;
        Ok(())
    }

    fn earlier_pod(&self) -> Option<&'a Pod> {
        let before = self.host.results.get(&NodeTask::Before)?;
        before.probed.pod.as_ref()
    }

    fn find_what_kube_proxy_serves(&mut self, policy: &Policy) -> Result<()> {
        let (seen, plan) = while_busy(self.settings.wait_timeout, || look(policy, Scope::Both))?;
        let is_served = survey::served_by_proxy(&seen.node, &plan, policy);
        let probes = self.host.spec.verify.probes.iter();
        let served = probes.filter(|it| is_served(it.target.portal()));
        self.result.served_by_kube_proxy = served.cloned().collect();
        Ok(())
    }
}

/// Ready means only that the container runs: kube-proxy has no readiness probe.
fn await_sync(mode: Mode, patience: Duration) -> Result<()> {
    let has_synced = || -> Result<bool> {
        let all: Result<Vec<_>> = proxy::running()?.iter().map(|it| it.status()).collect();
        Ok(all?.iter().any(|it| it.synced && it.mode == Some(mode)))
    };
    let is_final = |it: &Result<bool>| !matches!(it, Ok(false));
    ensure!(
        poll(patience, Duration::from_secs(1), has_synced, is_final)?,
        "kube-proxy has written no rules in {mode} mode after {} s; see its log. If its first sync \
         failed, restart it, since from 1.34 it tries again only when a Service changes",
        patience.as_secs()
    );
    Ok(())
}
