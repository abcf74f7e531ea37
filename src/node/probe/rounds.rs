//! Many probes side by side: all at once, and then again those that failed.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::Limits;
use super::connection::{self, Connection};
use super::pods::LivePod;
use crate::kernel::tracked::Tracked;
use crate::rollout::probe::{Origin, Outcome, Probe, Protocol};

const PAUSE: Duration = Duration::from_millis(500);
/// Each takes a source port and a conntrack entry from the node's real traffic.
const MOST_AT_ONCE: u64 = 4096;
const SPARE_DESCRIPTORS: u64 = 64;

/// For each probe, why it failed.
pub type Errors = Vec<Option<String>>;

/// The probes as any client would make them.
pub fn plain(probes: &[Probe], pod: Option<&LivePod>, limits: Limits) -> Result<Vec<Outcome>> {
    repeat(probes, limits.attempts, |_, probes| {
        connection::try_all(&open(probes, pod)?, limits.timeout)
    })
}

/// The probes that stay silent for `time`. Of very many, only those of the first group that has any.
pub fn within(time: Duration, probes: &[Probe], pod: Option<&LivePod>) -> Result<Vec<Outcome>> {
    const SHORT_PAUSE: Duration = Duration::from_millis(100);
    let mut silent = Vec::new();
    for group in probes.chunks(most_at_once()) {
        let (start, mut pending) = (Instant::now(), group.to_vec());
        loop {
            // Time for a second try, since one packet may be lost.
            let timeout = time.saturating_sub(start.elapsed()).min(time / 2);
            silent = plain(
                &pending,
                pod,
                Limits {
                    attempts: 1,
                    timeout,
                },
            )?;
            silent.retain(|it| it.error.is_some());
            if silent.is_empty() || start.elapsed() + 2 * SHORT_PAUSE >= time {
                break;
            }
            pending = silent.iter().map(|it| it.probe.clone()).collect();
            sleep(SHORT_PAUSE);
        }
        if !silent.is_empty() {
            break;
        }
    }
    Ok(silent)
}

/// The outcomes, in order.
pub fn repeat(
    probes: &[Probe],
    attempts: u64,
    mut attempt: impl FnMut(u64, &[&Probe]) -> Result<Errors>,
) -> Result<Vec<Outcome>> {
    let mut outcomes = Vec::new();
    for group in probes.chunks(most_at_once()) {
        let mut errors = vec![None; group.len()];
        let mut pending: Vec<_> = (0..group.len()).collect();
        for round in 0..attempts.max(1) {
            if round > 0 {
                sleep(PAUSE);
            }
            let probes: Vec<_> = pending.iter().map(|it| &group[*it]).collect();
            for (position, error) in pending.iter().zip(attempt(round, &probes)?) {
                errors[*position] = error;
            }
            pending.retain(|it| errors[*it].is_some());
            if pending.is_empty() {
                break;
            }
        }
        let tried = group.iter().cloned().zip(errors);
        outcomes.extend(tried.map(|(probe, error)| Outcome { probe, error }));
    }
    Ok(outcomes)
}

/// A socket for each probe, at its origin. Nothing is sent yet.
pub fn open(probes: &[&Probe], pod: Option<&LivePod>) -> Result<Vec<Connection>> {
    // The node's table, also for a pod's probes.
    let has_datagrams = probes.iter().any(|it| it.target.protocol == Protocol::Dns);
    let mut tracked = has_datagrams.then(Tracked::open).flatten();
    let mut open_for = |origins: &[Origin]| {
        let chosen = probes.iter().filter(|it| origins.contains(&it.origin));
        let opened = chosen.map(|it| Connection::open(&it.target, &mut tracked));
        opened.collect::<Vec<_>>().into_iter()
    };
    let mut on_host = open_for(&[Origin::Host, Origin::Peer]);
    let mut in_pod = match pod {
        Some(pod) => pod.namespace.enter(|| Ok(open_for(&[Origin::Pod])))?,
        None => Default::default(),
    };
    let next = |probe: &&Probe| match probe.origin {
        Origin::Pod => in_pod.next().expect("a pod's probes come with a pod"),
        Origin::Host | Origin::Peer => on_host.next().expect("each got a socket"),
    };
    Ok(probes.iter().map(next).collect())
}

/// Raises the limit on open files, which is commonly 1,024, as far as that helps.
pub fn most_at_once() -> usize {
    let (mut limit, ceiling) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    let wanted = ceiling.min(MOST_AT_ONCE + SPARE_DESCRIPTORS);
    if wanted > limit && setrlimit(Resource::RLIMIT_NOFILE, wanted, ceiling).is_ok() {
        limit = wanted;
    }
    let room = limit.saturating_sub(SPARE_DESCRIPTORS);
    room.clamp(1, MOST_AT_ONCE) as usize
}
