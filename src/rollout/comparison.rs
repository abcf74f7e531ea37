//! `verify`: with no earlier probes to go by, each node is compared with the others.

use std::collections::BTreeSet;

use super::probe::{AddressKind, Origin, Outcome, Probe, Protocol};
use super::verdict::{Seen, Verdict, describe};

/// What some node serves. Each node has its node ports at its own address.
pub struct Served(BTreeSet<Probe>);

impl Served {
    pub fn by<'a>(nodes: impl Iterator<Item = Seen<'a>>) -> Self {
        Self(nodes.flat_map(Seen::answered).map(anywhere).collect())
    }

    pub fn judge(&self, node: Seen) -> Verdict {
        let mut verdict = Verdict {
            verified: node.answered().cloned().collect(),
            ..Verdict::default()
        };
        let is_pod_served = node.answered().any(|it| it.origin == Origin::Pod);
        let silent = node.outcomes().filter(|it| it.error.is_some());
        let (silent, dead): (Vec<_>, Vec<_>) = silent.partition(|Outcome { probe, .. }| {
            probe.target.required || self.0.contains(&anywhere(probe))
        });
        let (excused, silent): (Vec<_>, Vec<_>) = silent.into_iter().partition(|outcome| {
            let is_dns = outcome.probe.target.protocol == Protocol::Dns;
            outcome.probe.needs_a_local_endpoint()
                || outcome.probe.origin == Origin::Pod && is_pod_served && !is_dns
        });
        verdict.problems.extend(describe(silent));
        let reasons = [
            (dead, "nor on any other node"),
            (
                excused,
                "perhaps by a network policy or the traffic policy Local",
            ),
        ];
        for (outcomes, reason) in reasons {
            let line = describe(outcomes).map(|it| format!("{it}, {reason}"));
            verdict.not_verified.extend(line);
        }
        if verdict.verified.is_empty() && verdict.problems.is_empty() {
            verdict.problems.push("no probe verifies it".into());
        }
        verdict
    }

    /// Those of the cluster's DNS and `kubernetes` that were tried, and answer on no node.
    pub fn dead_everywhere<'a>(&self, tried: impl Iterator<Item = &'a Probe>) -> Vec<&'static str> {
        let tried: Vec<_> = tried.collect();
        let is_dns = |it: &Probe| it.target.protocol == Protocol::Dns;
        let is_system_dns =
            |it: &Probe| is_dns(it) && it.target.service.starts_with("kube-system/");
        let has_system_dns = tried.iter().any(|it| is_system_dns(it));
        let is_dead = |wanted: &dyn Fn(&Probe) -> bool| {
            tried.iter().any(|probe| wanted(probe)) && !self.0.iter().any(wanted)
        };
        let is_cluster_dns = |it: &Probe| is_system_dns(it) || is_dns(it) && !has_system_dns;
        let dns = match is_dead(&is_cluster_dns) {
            true => Some("DNS"),
            false => is_dead(&|it| is_cluster_dns(it) && it.origin == Origin::Pod)
                .then_some("From a pod, DNS"),
        };
        let api = is_dead(&|it| it.target.service == "default/kubernetes");
        let dead = [dns, api.then_some("The Service kubernetes")];
        dead.into_iter().flatten().collect()
    }
}

fn anywhere(probe: &Probe) -> Probe {
    let mut probe = probe.clone();
    let address = &mut probe.target.address;
    if probe.target.kind == AddressKind::NodePort {
        address.set_ip(match address.is_ipv4() {
            true => [0; 4].into(),
            false => [0u8; 16].into(),
        });
    }
    probe
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::verdict::tests::{alone, probes, result};

    #[test]
    fn a_node_must_serve_what_another_does() {
        let other = result("a b dns local ^a ^b ^dns", "dead");
        for (answering, silent, passes) in [
            ("a b dns", "dead", true),
            ("a dns", "b", false),
            ("a", "local", true),
            ("a", "required!", false),
            ("a ^a ^dns", "^b", true),
            ("a ^a ^b", "^dns", false),
            ("a", "^a ^b", false),
            ("", "dead", false),
        ] {
            let own = result(answering, silent);
            let served = Served::by([alone(&other), alone(&own)].into_iter());
            let verdict = served.judge(alone(&own));
            assert_eq!(
                verdict.problems.is_empty(),
                passes,
                "{answering} / {silent}"
            );
        }
    }

    #[test]
    fn dns_that_answers_nowhere_is_found() {
        let tried = probes("a dns ^dns");
        for (answering, dead) in [
            ("a", vec!["DNS"]),
            ("a dns", vec!["From a pod, DNS"]),
            ("dns ^dns", vec![]),
        ] {
            let node = result(answering, "");
            let served = Served::by([alone(&node)].into_iter());
            assert_eq!(served.dead_everywhere(tried.iter()), dead);
        }
    }
}
