//! Trying the replacement while kube-proxy still serves. `docs/development/verifying.md` tells how.

mod blind_spots;
mod bypass;
mod ipvs;

use anyhow::Result;

use super::pods::{self, LivePod};
use super::{Limits, possible, rounds};
use crate::rollout::probe::{Origin, Outcome, Pod, Probe, Rehearsal};
pub(super) use blind_spots::BlindSpots;
use bypass::Bypass;

/// Makes again, hidden from kube-proxy, the probes that `answered` from this host and from its pod
/// `earlier`. Those of another host are passed over.
pub fn rehearse(answered: &[Probe], limits: Limits, earlier: Option<&Pod>) -> Result<Rehearsal> {
    let mut probes = answered.to_vec();
    probes.retain(Probe::tries_the_rules);
    let needs_pod = probes.iter().any(|it| it.origin == Origin::Pod);
    let pod = needs_pod
        .then(|| pods::find(&probes, earlier, 1).ok()?.pop())
        .flatten();
    let probes = possible(&probes, pod.as_ref());
    if probes.is_empty() {
        let reason = "no Service address answered from this node";
        return Ok(Rehearsal::NotRehearsed(reason.into()));
    }

    let mut bypass = match Bypass::set_up(&probes) {
        Ok(bypass) => bypass,
        Err(reason) => return Ok(Rehearsal::NotRehearsed(format!("{reason:#}"))),
    };
    // kube-proxy's filter rules refuse some new connections that nat left alone, which a replacement
    // behind netfilter would serve. They do not see those of the extra attempt, which is untracked.
    let outcomes = rounds::repeat(&probes, limits.attempts + 1, |round, probes| {
        bypass.attempt(probes, pod.as_ref(), round == 1, limits.timeout)
    });
    drop(bypass);
    let outcomes = match outcomes {
        Err(reason) if reason.is::<ipvs::TooManyConnections>() => {
            return Ok(Rehearsal::NotRehearsed(reason.to_string()));
        }
        other => other?,
    };
    Ok(match judge(outcomes, pod.as_ref(), limits)? {
        Rehearsal::Passed if needs_pod && pod.is_none() => {
            Rehearsal::NotRehearsed("the host passed, but the pod to probe from has gone".into())
        }
        verdict => verdict,
    })
}

fn judge(outcomes: Vec<Outcome>, pod: Option<&LivePod>, limits: Limits) -> Result<Rehearsal> {
    let (mut failed, passed): (Vec<_>, Vec<_>) =
        outcomes.into_iter().partition(|it| it.error.is_some());
    // What fails with kube-proxy too, as when its endpoints have just gone, says nothing.
    let again: Vec<_> = failed.iter().map(|it| it.probe.clone()).collect();
    let mut with_proxy = rounds::plain(&again, pod, limits)?.into_iter();
    failed.retain(|_| with_proxy.next().is_some_and(|it| it.error.is_none()));
    if failed.is_empty() && passed.is_empty() {
        let reason = "the Service addresses have stopped answering, with kube-proxy too";
        return Ok(Rehearsal::NotRehearsed(reason.into()));
    }
    let Some(first) = failed.first() else {
        return Ok(Rehearsal::Passed);
    };

    let blind_spots = BlindSpots::find()?;
    let excuse = blind_spots.hiding(&first.probe.target);
    failed.retain(|it| blind_spots.hiding(&it.probe.target).is_none());
    Ok(match excuse {
        Some(excuse) if failed.is_empty() => Rehearsal::NotRehearsed(excuse),
        _ => Rehearsal::Failed(failed),
    })
}
