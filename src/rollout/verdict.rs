//! Whether a node's probes verify it: what answered before must answer after.

use std::collections::{BTreeMap, BTreeSet};

use super::check::{Check, Findings};
use super::plugin::HEALTHZ_PORT;
use super::probe::sample::Sample;
use super::probe::{AddressKind, Origin, Outcome, Pod, Probe, Protocol, Rehearsal};
use super::run::NodeResult;
use super::some_of;

/// A task on a node, and the one on its peer.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    pub own: Option<&'a NodeResult>,
    pub peer: Option<&'a NodeResult>,
}

impl<'a> Seen<'a> {
    pub fn outcomes(self) -> impl Iterator<Item = &'a Outcome> {
        let both = self.own.into_iter().chain(self.peer);
        both.flat_map(|it| &it.probed.outcomes)
    }

    pub fn answered(self) -> impl Iterator<Item = &'a Probe> {
        let both = self.own.into_iter().chain(self.peer);
        both.flat_map(|it| it.probed.answered())
    }

    /// What could not be tried, each with its reason.
    pub fn not_tried(self) -> impl Iterator<Item = String> {
        let both = self.own.into_iter().chain(self.peer);
        let lines = both.flat_map(|it| it.probed.not_verified.iter().cloned());
        lines.chain(self.peer_error().map(peer_failed))
    }

    fn pod(self) -> Option<&'a Pod> {
        self.own?.probed.pod.as_ref()
    }

    fn peer_error(self) -> Option<&'a str> {
        self.peer?.error.as_deref()
    }
}

fn peer_failed(error: &str) -> String {
    format!("the probe from another host could not run: {error}")
}

/// One clause for each origin.
pub fn describe<'a>(silent: impl IntoIterator<Item = &'a Outcome>) -> Option<String> {
    let mut by_origin: BTreeMap<_, (Vec<_>, BTreeSet<_>)> = BTreeMap::new();
    for Outcome { probe, error } in silent {
        let (targets, errors) = by_origin.entry(probe.origin).or_default();
        targets.push(&probe.target);
        errors.extend(error);
    }
    let clauses = by_origin.into_iter().map(|(origin, (targets, errors))| {
        let verb = if targets.len() == 1 { "does" } else { "do" };
        format!(
            "{} {verb} not answer from {origin} ({})",
            some_of(targets),
            some_of(errors)
        )
    });
    clauses.reduce(|earlier, clause| format!("{earlier}; {clause}"))
}

/// Without an answer before the change, silence after it would mean nothing.
pub fn check_baseline(probes: &[Probe], before: Seen, findings: &mut Findings) {
    let silent = before.outcomes().filter(|it| it.error.is_some());
    let mut problems = Vec::from_iter(describe(silent.filter(|it| it.probe.target.required)));
    if let Some(error) = before.peer_error()
        && probes
            .iter()
            .any(|it| it.origin == Origin::Peer && it.target.required)
    {
        problems.push(peer_failed(error));
    }
    if !problems.is_empty() {
        findings.refuse(
            Check::Probe,
            format!("even before the change, {}", some_of(problems)),
            "Fix that first, or set unproxy_probe",
        );
    } else if before.answered().next().is_none() {
        findings.refuse(
            Check::Probe,
            "no probe answers before the change, so nothing could verify the node after it",
            "Set unproxy_probe or unproxy_probe_services, or skip this check to go on unverified",
        );
    }
}

/// The probes before the change follow the restart of the replacement's agent, so what that broke
/// would count as dead beforehand.
pub fn check_restart(
    at_first: Seen,
    now: Seen,
    mut is_gone: impl FnMut(&Probe) -> bool,
    findings: &mut Findings,
) {
    let answered: BTreeSet<_> = at_first.answered().collect();
    // A network policy may block one pod and not another.
    let is_same_pod = at_first.pod() == now.pod();
    let broken = now.outcomes().filter(|Outcome { probe, error }| {
        error.is_some()
            && answered.contains(probe)
            && (probe.origin != Origin::Pod || is_same_pod)
            && !is_gone(probe)
    });
    if let Some(broken) = describe(broken) {
        findings.refuse(
            Check::Probe,
            format!("with the replacement's agent restarted, {broken}"),
            "Fix the replacement there, or turn it off again",
        );
    }
}

pub fn check_rehearsal(rehearsal: Option<&Rehearsal>, findings: &mut Findings) {
    if let Some(Rehearsal::Failed(outcomes)) = rehearsal {
        findings.refuse(
            Check::Rehearsal,
            format!(
                "without kube-proxy, {}",
                describe(outcomes).unwrap_or_default()
            ),
            "Fix the replacement. unproxy_rehearse=false goes on without a rehearsal",
        );
    }
}

/// What tells which probes a node must answer.
#[derive(Clone, Copy)]
pub enum Baseline<'a> {
    Own,
    /// A node that an earlier run left half done has no before of its own. It must serve DNS, and
    /// the cluster IPs that answer on its peer, unless a NetworkPolicy may tell the two apart.
    Peer(&'a Sample),
}

/// What must answer after the change.
pub fn expected(probes: Vec<Probe>, before: Seen, baseline: Baseline) -> Vec<Probe> {
    let answered: BTreeSet<_> = before.answered().collect();
    let is_expected = |probe: &Probe| {
        let Probe { origin, target } = probe;
        let is_dns = target.protocol == Protocol::Dns;
        let on_peer = Probe {
            origin: Origin::Peer,
            target: target.clone(),
        };
        let on_peer = target.is_everywhere() && answered.contains(&on_peer);
        let is_due = match origin {
            // That says nothing of this node.
            Origin::Peer if target.is_everywhere() => return false,
            // A kube-proxy that ran there answered on it.
            Origin::Host if target.kind == AddressKind::HealthCheck => true,
            Origin::Host => on_peer || is_dns && target.is_everywhere(),
            // A network policy may keep a pod from all else.
            Origin::Pod => on_peer && is_dns,
            Origin::Peer => false,
        };
        let goes_by_peer =
            matches!(baseline, Baseline::Peer(sample) if !sample.may_shut_out(probe));
        target.required || answered.contains(probe) || goes_by_peer && is_due
    };
    probes.into_iter().filter(is_expected).collect()
}

#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    pub verified: Vec<Probe>,
    pub not_verified: Vec<String>,
    /// Empty if the node passes.
    pub problems: Vec<String>,
}

/// Whether a node passes on which nothing is silent, and nothing has answered either.
#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Needed,
    Optional,
}

/// `is_gone` tells a Service that has no endpoint any more. It is asked only while the node may
/// still pass, since each question delays the rollback.
pub fn judge(
    expected: &[Probe],
    after: Seen,
    answer: Answer,
    mut is_gone: impl FnMut(&Probe) -> bool,
) -> Verdict {
    let mut verdict = Verdict::default();
    let own = match after.own {
        Some(own) if own.error.is_none() => own,
        other => {
            let error = other.and_then(|it| it.error.clone());
            verdict
                .problems
                .push(error.unwrap_or("it was not verified".into()));
            return verdict;
        }
    };
    verdict.not_verified.clone_from(&own.probed.not_verified);
    let mut silent = Vec::new();
    let is_given_and_silent = |Outcome { probe, error }: &Outcome| {
        error.is_some()
            && probe.target.service.is_none()
            && probe.target.kind != AddressKind::HealthCheck
    };
    let may_pass = !after.outcomes().any(is_given_and_silent);
    for outcome in after.outcomes() {
        let Outcome { probe, error } = outcome;
        let target = &probe.target;
        if error.is_some()
            && target.address.port() == HEALTHZ_PORT
            && target.kind == AddressKind::HealthCheck
            && !target.required
        {
            verdict.not_verified.push(format!(
                "{target}: nothing answers there now, and no load balancer was seen to poll it"
            ));
        } else if error.is_some() {
            match may_pass && silent.is_empty() && is_gone(probe) {
                true => verdict
                    .not_verified
                    .push(format!("{target}: it has no endpoints now")),
                false => silent.push(outcome),
            }
        } else if own.served_by_kube_proxy.contains(probe) {
            let line =
                format!("{target} answers, but kube-proxy's remaining rules may be what serves it");
            match target.required {
                true => verdict.problems.push(line),
                false => verdict.not_verified.push(line),
            }
        } else {
            verdict.verified.push(probe.clone());
        }
    }
    verdict.problems.extend(describe(silent));
    if let Some(error) = after.peer_error() {
        let line = peer_failed(error);
        match expected
            .iter()
            .any(|it| it.origin == Origin::Peer && it.target.required)
        {
            true => verdict.problems.push(line),
            false => verdict.not_verified.push(line),
        }
    }
    let mut verified = verdict.verified.iter();
    let has_an_answer = verified.any(|it| it.target.kind != AddressKind::HealthCheck);
    if answer == Answer::Needed && !has_an_answer && verdict.problems.is_empty() {
        verdict.problems.push("no probe verifies it".into());
    }
    verdict.not_verified.dedup();
    verdict
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::rollout::probe::Target;

    /// A name that ends in `!` is required. One that starts with `@` is tried from a peer, and one
    /// that starts with `^` from a pod.
    fn probe(name: &str) -> Probe {
        Probe {
            origin: match name.as_bytes()[0] {
                b'@' => Origin::Peer,
                b'^' => Origin::Pod,
                _ => Origin::Host,
            },
            target: Target {
                address: "10.96.0.1:80".parse().unwrap(),
                protocol: if name.ends_with("dns") {
                    Protocol::Dns
                } else {
                    Protocol::Tcp
                },
                kind: AddressKind::Cluster,
                service: Some(name.trim_start_matches(['@', '^']).into()),
                local: name.ends_with("local"),
                required: name.ends_with('!'),
            },
        }
    }

    pub fn probes(names: &str) -> Vec<Probe> {
        names.split_whitespace().map(probe).collect()
    }

    pub fn result(answering: &str, silent: &str) -> NodeResult {
        let mut seen = NodeResult::default();
        for (names, error) in [(answering, None), (silent, Some("refused".to_owned()))] {
            let outcome = |probe| Outcome {
                probe,
                error: error.clone(),
            };
            seen.probed
                .outcomes
                .extend(probes(names).into_iter().map(outcome));
        }
        seen
    }

    pub fn alone(own: &NodeResult) -> Seen<'_> {
        Seen {
            own: Some(own),
            peer: None,
        }
    }

    #[test]
    fn a_baseline_needs_an_answer_and_every_required_one() {
        for (answering, silent, refusals) in
            [("a", "b", 0), ("a", "b!", 1), ("", "b", 1), ("", "", 1)]
        {
            let mut findings = Findings::default();
            check_baseline(&[], alone(&result(answering, silent)), &mut findings);
            assert_eq!(findings.refusals.len(), refusals, "{answering} / {silent}");
        }
    }

    #[test]
    fn what_an_agents_restart_breaks_is_not_dead_beforehand() {
        let at_first = result("a b gone", "dead");
        for (silent, refusals) in [("dead", 0), ("gone", 0), ("b", 1)] {
            let (now, mut findings) = (result("a", silent), Findings::default());
            let is_gone = |it: &Probe| it.target.is_of("gone");
            check_restart(alone(&at_first), alone(&now), is_gone, &mut findings);
            assert_eq!(findings.refusals.len(), refusals, "{silent}");
        }
    }

    #[test]
    fn without_a_baseline_dns_is_expected_and_what_answers_on_the_peer() {
        let all = || probes("a b c! dns local policy @b @local");
        let before = result("a @b @local", "b c! dns local policy");
        let expect = |baseline| expected(all(), alone(&before), baseline);
        let guarded = Sample {
            guarded: ["b".into(), "dns".into()].into(),
            ..Sample::default()
        };
        let open = Sample::default();
        assert_eq!(expect(Baseline::Own), probes("a c! @local"));
        assert_eq!(expect(Baseline::Peer(&open)), probes("a b c! dns @local"));
        assert_eq!(expect(Baseline::Peer(&guarded)), probes("a c! @local"));
    }

    #[test]
    fn what_answered_only_at_times_is_not_expected() {
        let mut before = result("a lucky", "");
        before.probed.unsteady = probes("lucky").into_iter().collect();
        assert_eq!(
            expected(probes("a lucky"), alone(&before), Baseline::Own),
            probes("a")
        );
    }

    #[test]
    fn a_node_passes_only_on_an_answer() {
        for (answering, silent, kept, verified, passes) in [
            ("a b", "", "", 2, true),
            ("a", "b", "", 1, false),
            ("a", "gone", "", 1, true),
            ("", "gone", "", 0, false),
            ("", "", "", 0, false),
            ("a b", "", "b", 1, true),
            ("a b!", "", "b!", 1, false),
            ("a", "", "a", 0, false),
        ] {
            let mut after = result(answering, silent);
            after.served_by_kube_proxy = probes(kept);
            let verdict = judge(&[], alone(&after), Answer::Needed, |it| {
                it.target.is_of("gone")
            });
            let found = (verdict.verified.len(), verdict.problems.is_empty());
            assert_eq!(found, (verified, passes), "{answering} / {silent} / {kept}");
        }
    }

    #[test]
    fn a_node_that_has_failed_waits_for_no_further_lookup() {
        let (after, mut asked) = (result("a", "gone b c d"), Vec::new());
        let verdict = judge(&[], alone(&after), Answer::Needed, |probe| {
            asked.extend(probe.target.service.clone());
            probe.target.is_of("gone")
        });
        assert_eq!(
            (verdict.problems.len(), asked.join(" ")),
            (1, "gone b".into())
        );
    }

    #[test]
    fn a_task_that_did_not_happen_is_no_pass() {
        let (fine, lost) = (
            result("a", ""),
            NodeResult {
                error: Some("no route".into()),
                ..NodeResult::default()
            },
        );
        for (own, peer, expected, passes) in [
            (None, None, "", false),
            (Some(&lost), None, "", false),
            (Some(&fine), Some(&lost), "@b!", false),
            (Some(&fine), Some(&lost), "@b", true),
        ] {
            let verdict = judge(
                &probes(expected),
                Seen { own, peer },
                Answer::Optional,
                |_| false,
            );
            assert_eq!(verdict.problems.is_empty(), passes, "{verdict:?}");
        }
    }
}
