//! Trying Service addresses from this host and from one of its pods.

mod connection;
mod pods;
mod rehearsal;
mod rounds;
mod translated;
mod trial;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;

pub use crate::rollout::probe::parse_address as parse_target;
use crate::rollout::probe::{AddressKind, Origin, Outcome, Pod, Probe, Probed, Protocol, Target};
use crate::rollout::some_of;
pub use connection::HOP_LIMIT;
use pods::LivePod;
pub use pods::addresses as pod_addresses;
pub use rehearsal::rehearse;
pub use trial::Trial;

/// How many pods are considered, of which a network policy may block some.
const MOST_PODS: usize = 4;
/// How many further connections show that a probe is steady.
const MORE_CONNECTIONS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How often a probe is tried before it has failed.
    pub attempts: u64,
    /// For each attempt.
    pub timeout: Duration,
}

/// For each target, why its last attempt failed, or nothing if one succeeded.
pub fn failures(targets: &[SocketAddr], attempts: u64, timeout: Duration) -> Vec<Option<String>> {
    let from_host = |address: &SocketAddr| Probe {
        origin: Origin::Host,
        target: Target {
            address: *address,
            protocol: Protocol::Tcp,
            kind: AddressKind::Cluster,
            service: None,
            local: false,
            required: true,
        },
    };
    let probes: Vec<_> = targets.iter().map(from_host).collect();
    match rounds::plain(&probes, None, Limits { attempts, timeout }) {
        Ok(tried) => tried.into_iter().map(|it| it.error).collect(),
        Err(error) => vec![Some(format!("{error:#}")); targets.len()],
    }
}

/// How many calls of `run` and `find_unsteady` fit side by side in one process.
pub fn most_runs(sampled_targets: usize) -> usize {
    const FOR_THE_OPERATORS_TARGETS: usize = 32;
    let sockets = MORE_CONNECTIONS * sampled_targets + FOR_THE_OPERATORS_TARGETS;
    (rounds::most_at_once() / sockets).max(1)
}

/// Tries each probe that can be tried. `earlier` is the pod of the run that this one is compared with.
pub fn run(probes: &[Probe], limits: Limits, earlier: Option<&Pod>) -> Result<Probed> {
    let mut probed = Probed::default();
    let (mut probes, unplaced): (Vec<_>, Vec<_>) = probes
        .iter()
        .cloned()
        .partition(|it| !it.target.address.ip().is_unspecified());
    if !unplaced.is_empty() {
        let reason = "the node has no address of that family";
        probed.not_verified.push(line(&unplaced, reason));
    }
    let translated = translated::take(&mut probes)?;
    if !translated.is_empty() {
        let reason = "that host's network plugin translates it before it leaves. \
                      Set unproxy_probe_from to a host outside the cluster";
        probed.not_verified.push(line(&translated, reason));
    }
    probes.sort_by_key(|it| it.origin == Origin::Pod);

    let mut candidates = Vec::new();
    if probes.iter().any(|it| it.origin == Origin::Pod) {
        match pods::find(&probes, earlier, MOST_PODS) {
            Ok(found) => candidates = found,
            Err(reason) => probed.not_verified.push(format!("from a pod: {reason:#}")),
        }
    }
    let mut candidates = candidates.into_iter();
    let mut pod = candidates.next();
    let possible = possible(&probes, pod.as_ref());
    probed.outcomes = rounds::plain(&possible, pod.as_ref(), limits)?;
    for other in candidates {
        if !is_blocked(&probed.outcomes) {
            break;
        }
        if replace_if_better(&mut probed.outcomes, &other, limits)? {
            pod = Some(other);
        }
    }

    if let Some(pod) = pod {
        let lacking = probes.iter().filter(|it| !pod.can_try(it));
        if let lacking @ [_, ..] = &lacking.cloned().collect::<Vec<_>>()[..] {
            let reason = "the pod has no address of that family";
            probed.not_verified.push(line(lacking, reason));
        }
        let is_another = earlier.is_some_and(|it| *it != pod.identity);
        if probed.outcomes.iter().any(failed_from_pod) && (is_another || !pod.is_alive()) {
            let failed = probed.outcomes.extract_if(.., |it| failed_from_pod(it));
            let failed: Vec<_> = failed.map(|it| it.probe).collect();
            let reason = "the pod that was probed from has ended";
            probed.not_verified.push(line(&failed, reason));
        }
        probed.pod = Some(pod.identity);
    }
    Ok(probed)
}

/// Where a network policy lets a client reach only some of a Service's endpoints, one answer is luck.
/// DNS is left out: a datagram may be lost, and no node is to pass without it.
pub fn find_unsteady(probed: &mut Probed) -> Result<()> {
    const ONCE: Limits = Limits {
        attempts: 1,
        timeout: Duration::from_secs(2),
    };
    let sampled = probed
        .answered()
        .filter(|it| it.target.protocol == Protocol::Tcp && !it.target.required);
    let copies: Vec<_> = sampled
        .flat_map(|it| std::iter::repeat_n(it.clone(), MORE_CONNECTIONS))
        .collect();
    if copies.is_empty() {
        return Ok(());
    }
    let earlier = probed.pod.as_ref();
    let pod = earlier.and_then(|_| pods::find(&copies, earlier, 1).ok()?.pop());
    let pod = pod.filter(|it| Some(&it.identity) == earlier);
    let tried = rounds::plain(&possible(&copies, pod.as_ref()), pod.as_ref(), ONCE)?;
    let failed = tried.into_iter().filter(|it| it.error.is_some());
    probed.unsteady = failed.map(|it| it.probe).collect();
    if !probed.unsteady.is_empty() {
        let unsteady = Vec::from_iter(probed.unsteady.iter().cloned());
        let reason = "only some connections were answered, even before the change";
        probed.not_verified.push(line(&unsteady, reason));
    }
    Ok(())
}

fn possible(probes: &[Probe], pod: Option<&LivePod>) -> Vec<Probe> {
    let is_possible =
        |probe: &&Probe| pod.map_or(probe.origin != Origin::Pod, |pod| pod.can_try(probe));
    probes.iter().filter(is_possible).cloned().collect()
}

fn failed_from_pod(outcome: &Outcome) -> bool {
    outcome.probe.origin == Origin::Pod && outcome.error.is_some()
}

/// Whether the pod failed on a target that is not dead for the host too.
fn is_blocked(outcomes: &[Outcome]) -> bool {
    let failed = outcomes.iter().filter(|it| it.error.is_some());
    let (pod, host): (Vec<_>, Vec<_>) = failed.partition(|it| it.probe.origin == Origin::Pod);
    let dead: std::collections::BTreeSet<_> = host.iter().map(|it| &it.probe.target).collect();
    pod.iter().any(|it| !dead.contains(&it.probe.target))
}

/// Takes the outcomes of `other` for the pod's, if it gets more answers.
fn replace_if_better(outcomes: &mut Vec<Outcome>, other: &LivePod, limits: Limits) -> Result<bool> {
    let from_pod = |outcome: &&Outcome| outcome.probe.origin == Origin::Pod;
    let answers = |all: &[Outcome]| {
        let all = all.iter().filter(from_pod);
        all.filter(|it| it.error.is_none()).count()
    };
    let probes = outcomes.iter().filter(from_pod).map(|it| it.probe.clone());
    let probes = possible(&probes.collect::<Vec<_>>(), Some(other));
    let once = Limits {
        attempts: 1,
        timeout: limits.timeout.min(Duration::from_secs(1)),
    };
    let tried = rounds::plain(&probes, Some(other), once)?;
    let is_better = answers(&tried) > answers(outcomes);
    if is_better {
        outcomes.retain(|it| it.probe.origin != Origin::Pod);
        outcomes.extend(tried);
    }
    Ok(is_better)
}

fn line(probes: &[Probe], reason: &str) -> String {
    let name = |it: &Probe| format!("{} from {}", it.target, it.origin);
    format!("{}: {reason}", some_of(probes.iter().map(name)))
}
