//! The probes of the moment in which kube-proxy's rules are detached. Every millisecond of them is
//! one without Services, if the replacement does not work.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

use super::pods::{self, LivePod};
use super::rehearsal::BlindSpots;
use super::{Limits, possible, rounds};
use crate::rollout::probe::{Outcome, Pod, Probe, Protocol};

/// Five of them leave time to attach again within 2 s, except in the largest legacy tables.
const TIME_FOR_EACH_ATTEMPT: Duration = Duration::from_millis(240);
const LEAST_TIME: Duration = Duration::from_secs(1);

pub struct Trial {
    probes: Vec<Probe>,
    pod: Option<LivePod>,
    limits: Limits,
}

impl Trial {
    /// Does all that is slow. `earlier` is the pod of the probes before the change.
    pub fn prepare(probes: &[Probe], limits: Limits, earlier: Option<&Pod>) -> Result<Self> {
        // A network policy may block any other pod.
        let pod = earlier.and_then(|_| pods::find(probes, earlier, 1).ok()?.pop());
        let pod = pod.filter(|it| Some(&it.identity) == earlier);
        let (mut probes, blind_spots) = (possible(probes, pod.as_ref()), BlindSpots::find()?);
        probes.retain(|probe| {
            probe.tries_the_rules() && blind_spots.hiding_while_detached(&probe.target).is_none()
        });
        probes.sort_by_key(|it| !it.target.required && it.target.protocol != Protocol::Dns);
        Ok(Self {
            probes,
            pod,
            limits,
        })
    }

    pub fn silent(&self) -> Result<Vec<Outcome>> {
        let time = TIME_FOR_EACH_ATTEMPT * self.limits.attempts as u32;
        rounds::within(time.max(LEAST_TIME), &self.probes, self.pod.as_ref())
    }

    /// With the rules attached again: those of `silent` that answer now, and so need the rules.
    /// The others have lost their endpoints or their pod, and no later trial has them. Where that
    /// would leave nothing to try, all are blamed.
    pub fn blame(&mut self, mut silent: Vec<Outcome>) -> Result<Vec<Outcome>> {
        let probes = Vec::from_iter(silent.iter().map(|it| it.probe.clone()));
        let limits = Limits {
            attempts: self.limits.attempts.min(2),
            ..self.limits
        };
        let mut again = rounds::plain(&probes, self.pod.as_ref(), limits)?.into_iter();
        let tried = BTreeSet::from_iter(probes);
        self.probes.retain(|it| !tried.contains(it));
        if !self.probes.is_empty() {
            silent.retain(|_| again.next().is_some_and(|it| it.error.is_none()));
        }
        Ok(silent)
    }
}
