//! `verify`: with no earlier probes to go by, each node is compared with the others, and each way
//! to a Service's pods with the other ways to them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::probe::sample::Sample;
use super::probe::{AddressKind, Origin, Outcome, Probe, Protocol, Target};
use super::verdict::{Seen, Verdict, describe};

/// What some node serves. Each node has its node ports at its own address.
pub struct Served(BTreeSet<Probe>);

/// A node, with what tells whether its silent probes are its fault.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub seen: Seen<'a>,
    pub sample: &'a Sample,
    /// The Node's address of each family.
    pub addresses: &'a [IpAddr],
    /// Those of them that kube-proxy's `nodePortAddresses` leaves out.
    pub without_node_ports: &'a [IpAddr],
}

/// Why a probe is silent, as far as the others tell.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Silence {
    /// Another node serves it, or every node must.
    Fault,
    /// Nothing of its kind answers, while the pods do.
    DeadKind,
    DeadService,
    Policy,
    LeftOut,
}

/// Probes that stand and fall together: from one origin, to one kind of address in one family.
type Kind = (Origin, AddressKind, bool);

impl Served {
    pub fn by<'a>(nodes: impl Iterator<Item = Seen<'a>>) -> Self {
        Self(nodes.flat_map(Seen::answered).map(anywhere).collect())
    }

    pub fn judge(&self, node: Candidate) -> Verdict {
        let mut verdict = Verdict {
            verified: node.seen.answered().cloned().collect(),
            ..Verdict::default()
        };
        let own = Own::of(node);
        let mut silent: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for outcome in node.seen.outcomes().filter(|it| it.error.is_some()) {
            let silence = self.explain(&outcome.probe, &own);
            silent.entry(silence).or_default().push(outcome);
        }
        for (silence, outcomes) in silent {
            let (lines, reason) = match silence {
                Silence::Fault => (&mut verdict.problems, ""),
                Silence::DeadKind => (
                    &mut verdict.problems,
                    ", although the same pods answer at another address",
                ),
                Silence::DeadService => (&mut verdict.not_verified, ", nor on any other node"),
                Silence::Policy => (
                    &mut verdict.not_verified,
                    ", perhaps by a network policy or the traffic policy Local",
                ),
                Silence::LeftOut => (
                    &mut verdict.not_verified,
                    ", since nodePortAddresses leaves that address out",
                ),
            };
            lines.extend(describe(outcomes).map(|it| it + reason));
        }
        let mut verified = verdict.verified.iter();
        let has_an_answer = verified.any(|it| it.target.kind != AddressKind::HealthCheck);
        if !has_an_answer && verdict.problems.is_empty() {
            verdict.problems.push("no probe verifies it".into());
        }
        verdict
    }

    fn explain(&self, probe: &Probe, own: &Own) -> Silence {
        let Probe { origin, target } = probe;
        let is_left_out = own.node.without_node_ports.contains(&target.address.ip());
        // It answers with or without endpoints, and no network policy applies to it.
        let is_own_health_check =
            target.kind == AddressKind::HealthCheck && *origin == Origin::Host;
        if target.required {
            Silence::Fault
        } else if target.kind.is_on_each_node() && is_left_out {
            Silence::LeftOut
        } else if is_own_health_check {
            Silence::Fault
        } else if own.is_excused(probe) {
            Silence::Policy
        } else if own.dead_kinds.contains(&kind_of(probe)) {
            Silence::DeadKind
        } else if !self.0.contains(&anywhere(probe)) {
            Silence::DeadService
        } else if *origin == Origin::Pod && own.is_pod_served && target.protocol != Protocol::Dns {
            Silence::Policy
        } else {
            Silence::Fault
        }
    }

    /// Those of the cluster's DNS and `kubernetes` that were tried, and answer on no node.
    pub fn dead_everywhere<'a>(&self, tried: impl Iterator<Item = &'a Probe>) -> Vec<&'static str> {
        let tried: Vec<_> = tried.collect();
        let is_dns = |it: &Probe| it.target.protocol == Protocol::Dns;
        let is_system_dns = |probe: &Probe| {
            let service = probe.target.service.as_ref();
            is_dns(probe) && service.is_some_and(|name| name.starts_with("kube-system/"))
        };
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
        let api = is_dead(&|it| it.target.is_of("default/kubernetes"));
        let dead = [dns, api.then_some("The Service kubernetes")];
        dead.into_iter().flatten().collect()
    }
}

/// What a node's own probes show.
struct Own<'a> {
    node: Candidate<'a>,
    is_pod_served: bool,
    dead_kinds: BTreeSet<Kind>,
}

impl<'a> Own<'a> {
    fn of(node: Candidate<'a>) -> Self {
        let mut own = Self {
            node,
            is_pod_served: node.seen.answered().any(|it| it.origin == Origin::Pod),
            dead_kinds: BTreeSet::new(),
        };
        own.dead_kinds = own.find_dead_kinds();
        own
    }

    /// One silent address may be its Service's doing, as when its pods listen in one family only.
    fn find_dead_kinds(&self) -> BTreeSet<Kind> {
        let Candidate { seen, sample, .. } = self.node;
        let pods_of: BTreeMap<_, _> = sample.same_pods().collect();
        let pods = |probe: &Probe| pods_of.get(&way_in(&probe.target)).copied();
        let alive: BTreeSet<_> = seen.answered().map(kind_of).collect();
        let reached = seen
            .answered()
            .filter_map(|it| Some((it.origin, pods(it)?)));
        let reached: BTreeSet<_> = reached.collect();
        let is_evidence = |probe: &&Probe| {
            // Another host has tried nothing but this node's node ports.
            let witness = match probe.origin {
                Origin::Peer => Origin::Host,
                origin => origin,
            };
            pods(probe).is_some_and(|pods| reached.contains(&(witness, pods)))
                && self.must_reach(probe)
        };
        let silent = seen.outcomes().filter(|it| it.error.is_some());
        let evidence = silent
            .map(|Outcome { probe, .. }| probe)
            .filter(is_evidence);
        let kinds = evidence.map(kind_of);
        kinds.filter(|it| !alive.contains(it)).collect()
    }

    /// If the pods behind it are up.
    fn must_reach(&self, probe: &Probe) -> bool {
        let target = &probe.target;
        let mut addresses = self.node.addresses.iter();
        let is_possible = match probe.origin {
            // A pod's policy, or a service mesh, may leave it only the cluster IPs.
            Origin::Pod => target.kind == AddressKind::Cluster,
            _ => addresses.any(|it| it.is_ipv4() == target.address.is_ipv4()),
        };
        is_possible && !self.is_excused(probe)
    }

    fn is_excused(&self, probe: &Probe) -> bool {
        probe.needs_a_local_endpoint() || self.node.sample.may_shut_out(probe)
    }
}

fn kind_of(Probe { origin, target }: &Probe) -> Kind {
    (*origin, target.kind, target.address.is_ipv4())
}

fn anywhere(probe: &Probe) -> Probe {
    Probe {
        origin: probe.origin,
        target: as_sampled(&probe.target),
    }
}

fn way_in(target: &Target) -> (SocketAddr, Protocol) {
    (as_sampled(target).address, target.protocol)
}

fn as_sampled(target: &Target) -> Target {
    let mut target = target.clone();
    if target.kind.is_on_each_node() {
        target.address.set_ip(match target.address.is_ipv4() {
            true => [0; 4].into(),
            false => [0u8; 16].into(),
        });
    }
    target
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::run::NodeResult;
    use crate::rollout::verdict::tests::{alone, probes, result};

    fn candidate<'a>(own: &'a NodeResult, sample: &'a Sample) -> Candidate<'a> {
        Candidate {
            seen: alone(own),
            sample,
            addresses: &[],
            without_node_ports: &[],
        }
    }

    #[test]
    fn a_node_must_serve_what_another_does() {
        let other = result(
            "a b dns local ^a ^b ^dns guarded guarded-dns ^guarded-dns",
            "dead",
        );
        let sample = Sample {
            guarded: ["guarded".into(), "guarded-dns".into()].into(),
            ..Sample::default()
        };
        for (answering, silent, passes) in [
            ("a b dns", "dead", true),
            ("a dns", "b", false),
            ("a", "local", true),
            ("a", "required!", false),
            ("a ^a ^dns", "^b", true),
            ("a ^a ^b", "^dns", false),
            ("a", "^a ^b", false),
            ("", "dead", false),
            ("a", "guarded guarded-dns", true),
            ("a ^a", "^guarded-dns", false),
        ] {
            let own = result(answering, silent);
            let served = Served::by([alone(&other), alone(&own)].into_iter());
            let problems = served.judge(candidate(&own, &sample)).problems;
            assert_eq!(problems.is_empty(), passes, "{answering} / {silent}");
        }
    }

    /// A Service's letter, and then `4` or `6` for a cluster IP, `n` for a node port or `h` for a
    /// health check. `@` in front is from a peer, and `^` from a pod.
    fn way(name: &str, node: u8) -> Probe {
        let mut probe = probes(name).remove(0);
        let letters = probe.target.service.clone().unwrap();
        let &[service, way] = letters.as_bytes() else {
            panic!("{name}");
        };
        let (kind, address) = match way {
            b'4' => (AddressKind::Cluster, format!("10.96.0.{service}:80")),
            b'6' => (AddressKind::Cluster, format!("[fd00::{service}]:80")),
            b'n' => (AddressKind::NodePort, format!("10.0.0.{node}:3{service}")),
            _ => (
                AddressKind::HealthCheck,
                format!("10.0.0.{node}:4{service}"),
            ),
        };
        probe.target.service = Some(letters[..1].into());
        (probe.target.kind, probe.target.address) = (kind, address.parse().unwrap());
        probe
    }

    fn node(number: u8, answering: &str, silent: &str) -> NodeResult {
        let mut found = result(answering, silent);
        let names = answering
            .split_whitespace()
            .chain(silent.split_whitespace());
        for (outcome, name) in found.probed.outcomes.iter_mut().zip(names) {
            outcome.probe = way(name, number);
        }
        found
    }

    /// A network policy guards the pods of `g`.
    fn sample() -> Sample {
        let ways = |service| ["4", "6", "n"].map(|end| way(&format!("{service}{end}"), 1).target);
        let targets = ["a", "b", "g"].into_iter().flat_map(ways);
        Sample {
            targets: targets.map(|it| as_sampled(&it)).collect(),
            ways_to_the_same_pods: vec![vec![0, 1, 2], vec![3, 4, 5], vec![6, 7, 8]],
            guarded: ["g".into()].into(),
            ..Sample::default()
        }
    }

    #[test]
    fn a_whole_kind_of_address_must_not_be_dead_while_the_pods_answer() {
        let (sample, addresses) = (
            sample(),
            ["10.0.0.1", "fd00::1"].map(|it| it.parse().unwrap()),
        );
        for (answering, silent, families, left_out, passes) in [
            ("a4 b4", "an bn", 2, 0, false),
            ("a4 b4", "an bn", 2, 1, true),
            ("a4 b4 bn", "an", 2, 0, true),
            ("b4", "a4 an", 2, 0, true),
            ("a4 an", "@an", 2, 0, false),
            ("a4 g4 gn", "@gn", 2, 0, true),
            ("a4 b4", "a6 b6", 2, 0, false),
            ("a4 b4", "a6 b6", 1, 0, true),
            ("a4 b4 b6", "a6", 2, 0, true),
            ("a4 a6 ^a4", "^a6", 2, 0, false),
            ("a4 an ^a4", "^an", 2, 0, true),
            ("a4", "ah", 2, 0, false),
            ("a4", "ah", 2, 1, true),
            ("a4 ah", "@ah", 2, 0, true),
            ("ah", "", 2, 0, false),
        ] {
            let own = node(1, answering, silent);
            let verdict = Served::by([alone(&own)].into_iter()).judge(Candidate {
                addresses: &addresses[..families],
                without_node_ports: &addresses[..left_out],
                ..candidate(&own, &sample)
            });
            let case = format!("{answering} / {silent}: {verdict:?}");
            assert_eq!(verdict.problems.is_empty(), passes, "{case}");
        }
    }

    #[test]
    fn other_hosts_must_reach_a_health_check_if_they_reach_another_nodes() {
        let (own, other) = (node(1, "a4 ah", "@ah"), node(2, "a4 ah @ah", ""));
        let served = Served::by([alone(&own), alone(&other)].into_iter());
        assert_eq!(served.judge(candidate(&own, &sample())).problems.len(), 1);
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
