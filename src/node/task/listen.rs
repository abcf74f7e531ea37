//! What each task does about the node's real connections. A node that cannot count them says so,
//! and is judged by its probes.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Worker, limits};
use crate::ansible::trace;
use crate::kernel::route;
use crate::model::{Node, TCP, UDP};
use crate::node::probe;
use crate::node::traffic::{self, Listener, Timing};
use crate::ownership::Ranges;
use crate::rollout::check::Check;
use crate::rollout::lifecycle::State;
use crate::rollout::operation::Operation;
use crate::rollout::probe::{AddressKind, Origin, Probe, Protocol, Target};
use crate::rollout::progress::Change;
use crate::rollout::run::{NodeTask, Purge};
use crate::rollout::settings::TaskFiles;
use crate::rollout::traffic::Heard;
use crate::rollout::traffic::comparison::Silence;

/// With the probes. It leaves time to attach the rules again within 2 s.
const WHILE_DETACHED: Duration = Duration::from_millis(800);
const AFTER_THE_PURGE: Timing = Timing {
    window: Duration::from_secs(5),
    longest: Duration::from_secs(10),
    // TCP sends its SYN again after one second.
    grace: Duration::from_secs(2),
};

impl Worker<'_> {
    /// Nothing is to delay a way back, or a node that may have no Services.
    pub(super) fn listens(&self) -> bool {
        let spec = &self.host.spec;
        let goes_on = match self.run.operation {
            Operation::Rehearse | Operation::Remove => true,
            Operation::Switch => match spec.change {
                Some(Change::Clean) => spec.felix.as_ref().is_some_and(|it| it.edit.is_some()),
                other => other == Some(Change::Switch),
            },
            Operation::Restore | Operation::Verify => false,
        };
        let is_wanted = !self.check_mode && !self.settings.listen.is_zero();
        goes_on && is_wanted && !spec.progress.is_half_done()
    }

    pub(super) fn pods(&self) -> Ranges {
        Ranges::of_valid(&Vec::from_iter(
            self.run.pod_cidrs.split(',').map(str::trim),
        ))
    }

    fn unless_it_fails<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let note = |error| self.result.traffic.obstacle = Some(format!("{error:#}"));
        outcome.map_err(note).ok()
    }

    pub(super) fn recall(&mut self, node: &Node) -> Result<()> {
        let recalled = traffic::recall(node, &self.pods())?;
        let found = &mut self.result.traffic;
        (found.pollers, found.recalled) = (recalled.pollers, recalled.routed);
        // Until its agent has restarted, the replacement may serve nobody.
        if !self.settings.restart_agents {
            found.recalled.extend(recalled.others);
        }
        Ok(())
    }

    pub(super) fn start_listening(&mut self) -> Option<Listener> {
        let started = self.listens().then(|| Listener::start(&self.pods()))?;
        self.unless_it_fails(started).flatten()
    }

    /// That of the checks, unless it has counted what came before the replacement was turned on.
    pub(super) fn go_on_listening(&mut self) -> Option<Listener> {
        let may_be_turned_on = self.host.spec.agent_has_restarted
            || self.settings.has(TaskFiles::BeforeBatch)
                && !self.settings.checks(Check::Replacement);
        let check = self.host.results.get(&NodeTask::Check);
        let goes_on = check.is_some_and(|it| it.traffic.is_listening) && !may_be_turned_on;
        let resumed = goes_on.then(|| Listener::resume(&self.pods()).ok().flatten());
        resumed.flatten().or_else(|| self.start_listening())
    }

    /// Before a change.
    pub(super) fn hear_out(&mut self, mut listener: Listener) {
        let heard = trace::timed("listen", || listener.heard_in(self.settings.listen));
        let heard = heard.and_then(|heard| {
            self.note(&listener, &heard)?;
            listener.keep_as_baseline(&heard)
        });
        self.unless_it_fails(heard);
    }

    /// The end of `rehearse`, whose wait the operator may have cut short.
    pub(super) fn finish_listening(&mut self) -> Result<()> {
        let heard = self.resume().and_then(|listener| {
            let heard = listener.heard_in(Duration::ZERO)?;
            self.note(&listener, &heard)
        });
        self.unless_it_fails(heard);
        traffic::stop().map(drop)
    }

    fn resume(&self) -> Result<Listener> {
        Listener::resume(&self.pods())?.context("a reboot or another program has ended that")
    }

    fn note(&mut self, listener: &Listener, heard: &Heard) -> Result<()> {
        let found = &mut self.result.traffic;
        found.counts = Some(heard.counts());
        if self.run.operation != Operation::Switch {
            let reliance = listener.reliance(heard)?;
            (found.clients, found.blind_spots) = (reliance.clients, reliance.blind_spots);
            found.pollers = heard.pollers();
        }
        Ok(())
    }

    /// The one that has this change's baseline.
    pub(super) fn listener_after(&mut self) -> Option<Listener> {
        let (spec, before) = (&self.host.spec, self.host.results.get(&NodeTask::Before)?);
        let has_baseline = before.traffic.is_listening && before.traffic.obstacle.is_none();
        let is_due = spec.verify.purge != Purge::Done || self.settings.is_watched();
        let resumed = (has_baseline && is_due && spec.status.state == State::Changing)
            .then(|| self.resume())?;
        self.unless_it_fails(resumed)
    }

    pub(super) fn count_anew(&mut self, listener: &mut Option<Listener>) {
        let restarted = listener.as_mut().map(Listener::restart).transpose();
        if self.unless_it_fails(restarted).is_none() {
            *listener = None;
        }
    }

    /// After `count_anew`.
    pub(super) fn compare(&mut self, listener: Option<&Listener>) {
        let compared = trace::timed("compare the real connections", || {
            listener.map(|it| it.compare(AFTER_THE_PURGE)).transpose()
        });
        if let Some((heard, silent)) = self.unless_it_fails(compared).flatten() {
            let found = &mut self.result.traffic;
            (found.counts, found.silent) = (Some(heard.counts()), silent);
        }
    }

    /// After a change, only a second verdict that follows the operator's tasks still needs it.
    /// What a killed run has left goes too.
    pub(super) fn stop_listening_unless_watched(&mut self) {
        let spec = &self.host.spec;
        let is_first = spec.status.state == State::Changing && spec.verify.purge == Purge::Due;
        if !(self.listens() && is_first && self.settings.is_watched()) {
            let stopped = traffic::stop();
            self.unless_it_fails(stopped);
        }
    }

    /// On the peer: whether the Services that have fallen silent on the node answer here.
    pub(super) fn try_what_is_silent(&mut self) -> Result<()> {
        let after = self.host.results.get(&NodeTask::After);
        let silent = after.iter().flat_map(|it| &it.traffic.silent);
        let mut probes = Vec::new();
        for silence in silent.filter(|it| !it.is_unserved) {
            probes.extend(
                self.probe_for(silence)?
                    .map(|it| (it, silence.group.portal)),
            );
        }
        let all = Vec::from_iter(probes.iter().map(|(probe, _)| probe.clone()));
        let mut probed = probe::run(&all, limits(1), None)?;
        probe::find_unsteady(&mut probed)?;
        probes.retain(|(probe, _)| probed.answered().any(|it| it == probe));
        self.result.traffic.served_elsewhere = probes.into_iter().map(|it| it.1).collect();
        Ok(())
    }

    /// `None` where the protocol cannot be probed, or the operator wants no probe there.
    fn probe_for(&self, silence: &Silence) -> Result<Option<Probe>> {
        let (portal, spec) = (silence.group.portal, &self.host.spec);
        let protocol = match (portal.protocol, portal.port) {
            (TCP, _) => Protocol::Tcp,
            (UDP, 53) => Protocol::Dns,
            _ => return Ok(None),
        };
        let mut address = SocketAddr::new(portal.address, portal.port);
        let sample = self.run.samples.get(spec.sample);
        if self.settings.services.wants_none()
            || sample.is_some_and(|it| it.spares(address, silence.kind))
        {
            return Ok(None);
        }
        if silence.kind == AddressKind::NodePort {
            let node = spec
                .addresses
                .iter()
                .find(|it| it.is_ipv4() == address.is_ipv4());
            match node
                .map(|it| route::source_towards(*it))
                .transpose()?
                .flatten()
            {
                Some(own) => address.set_ip(own),
                None => return Ok(None),
            }
        }
        let target = Target {
            address,
            protocol,
            kind: silence.kind,
            service: Default::default(),
            local: false,
            required: false,
        };
        Ok(Some(Probe {
            origin: Origin::Host,
            target,
        }))
    }
}

/// Within the moment in which kube-proxy's rules are detached. It is too short to tell a slow
/// endpoint from a lost one, so only the connections that nothing has taken count.
pub(super) fn unserved_while_detached(
    listener: Option<&Listener>,
    spent: Duration,
) -> Vec<Silence> {
    let window = WHILE_DETACHED.saturating_sub(spent);
    let timing = Timing {
        window,
        longest: window,
        grace: Duration::from_millis(200),
    };
    let compared = listener.and_then(|it| it.compare(timing).ok());
    let silent = compared.into_iter().flat_map(|(_, silent)| silent);
    silent.filter(|it| it.is_unserved).collect()
}
