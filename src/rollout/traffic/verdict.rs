//! What a node's real connections mean for its change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::comparison::Silence;
use super::{Client, Counts};
use crate::ansible::sample;
use crate::model::Portal;
use crate::network_plugins::{self, Missed};
use crate::rollout::check::{Check, Findings};
use crate::rollout::plugin::{HEALTHZ_PORT, Takeover, Traits};
use crate::rollout::probe::{AddressKind, Origin, Probe};
use crate::rollout::some_of;
use crate::rollout::verdict::Verdict;

const RESTART: &str =
    "Set unproxy_restart_agents=true, so that its agent restarts once kube-proxy has ended";

/// What one task found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Observed {
    /// The task has left the node listening, which the end of the run must stop.
    pub is_listening: bool,
    pub counts: Option<Counts>,
    /// Why the node could not listen.
    pub obstacle: Option<String>,
    /// Those that only kube-proxy served while the node listened.
    pub clients: Vec<Client>,
    /// Why there may be more of them.
    pub blind_spots: BTreeSet<String>,
    /// Those that conntrack remembers kube-proxy to have served.
    pub recalled: Vec<Client>,
    pub pollers: BTreeSet<IpAddr>,
    pub silent: Vec<Silence>,
    /// From the peer: the addresses of `silent` whose Service answers there.
    pub served_elsewhere: BTreeSet<Portal>,
}

/// A node's part of the report.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Status {
    pub before: Option<Counts>,
    pub after: Option<Counts>,
    pub clients: Vec<Dependent>,
}

/// A client that relies on kube-proxy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dependent {
    pub client: String,
    pub address: String,
    pub service: Option<String>,
    pub connections: u64,
}

/// What the API server says of an address now.
#[derive(Clone, Debug, PartialEq)]
pub enum Owner {
    /// It would not say.
    Unknown,
    Nobody,
    Service {
        name: String,
        kind: AddressKind,
        /// It has had a ready endpoint for this node's clients throughout the change.
        was_up: bool,
    },
}

impl Owner {
    fn name(&self) -> Option<&str> {
        match self {
            Self::Service { name, .. } => Some(name),
            Self::Unknown | Self::Nobody => None,
        }
    }

    fn in_brackets(&self) -> String {
        self.name().map(|it| format!(" ({it})")).unwrap_or_default()
    }
}

impl Observed {
    /// For the report.
    pub fn not_tried(&self) -> impl Iterator<Item = String> {
        let obstacle = self.obstacle.iter();
        let obstacle = obstacle.map(|it| format!("real connections could not be counted: {it}"));
        let blind = self.blind_spots.iter();
        obstacle.chain(blind.map(|it| format!("whether some clients rely on kube-proxy: {it}")))
    }
}

/// The clients whose Service still exists, and a list of them for each remedy.
fn by_remedy(
    clients: &[Client],
    product: &str,
    mut owner_of: impl FnMut(Portal) -> Owner,
) -> (Vec<Dependent>, BTreeMap<&'static str, String>) {
    const USUAL: &str =
        "Have the replacement serve such clients, or point them at an address that it serves";
    let (mut dependents, mut lists) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for client in clients {
        let (owner, portal) = (owner_of(client.portal), client.portal);
        let missed = Missed {
            client: client.source.origin(),
            address: match owner {
                Owner::Nobody => continue,
                Owner::Unknown => client.kind,
                Owner::Service { kind, .. } => kind,
            },
            protocol: portal.protocol,
            is_ipv6: portal.address.is_ipv6(),
        };
        let remedy = network_plugins::likely_setting(product, missed).unwrap_or(USUAL);
        let phrase = format!("{} to {portal}{}", client.source, owner.in_brackets());
        lists.entry(remedy).or_default().push(phrase);
        dependents.push(Dependent {
            client: client.source.to_string(),
            address: portal.to_string(),
            service: owner.name().map(Into::into),
            connections: client.connections,
        });
    }
    let short = |(remedy, phrases)| (remedy, sample(phrases, 5, ", "));
    (dependents, lists.into_iter().map(short).collect())
}

/// Of those that a node has heard.
pub fn check_clients(
    clients: &[Client],
    product: &str,
    owner_of: impl FnMut(Portal) -> Owner,
    findings: &mut Findings,
) -> Vec<Dependent> {
    let (dependents, lists) = by_remedy(clients, product, owner_of);
    for (remedy, list) in lists {
        let problem = format!("only kube-proxy serves the connections of {list}");
        findings.refuse(Check::Clients, problem, remedy);
    }
    dependents
}

/// conntrack's flows may be older than the replacement's present settings, so they refuse nothing.
pub fn warn_of_recalled(
    clients: &[Client],
    product: &str,
    owner_of: impl FnMut(Portal) -> Owner,
    findings: &mut Findings,
) {
    for (remedy, list) in by_remedy(clients, product, owner_of).1 {
        findings.warn(format!(
            "conntrack shows that kube-proxy has served connections of {list}. They would fail \
             without it, unless the replacement has taken such clients over since. {remedy}."
        ));
    }
}

pub fn polled_by(pollers: &BTreeSet<IpAddr>) -> String {
    format!(
        "{} polls kube-proxy's port {HEALTHZ_PORT}, as a load balancer does",
        some_of(pollers)
    )
}

/// What becomes of the replacement's agent once kube-proxy's pod has ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Agent {
    Stays,
    Restarts,
}

/// `probes` are all of the node's, which include each health check node port.
pub fn check_health_checks(
    pollers: &BTreeSet<IpAddr>,
    probes: &[Probe],
    plugin: &Traits,
    agent: Agent,
    findings: &mut Findings,
) {
    let product = plugin.name();
    let lacks_restart = |takeover| takeover == Takeover::AfterRestart && agent == Agent::Stays;
    let polled = polled_by(pollers);
    if !pollers.is_empty() && plugin.healthz == Takeover::Never {
        let how = network_plugins::named(product).map(|it| it.how_to_serve_healthz);
        let how = how.unwrap_or("Or have the replacement serve it, and skip this check");
        findings.refuse(
            Check::HealthChecks,
            format!("{polled}, and nothing would answer there"),
            format!("Point that health check at another port first. {how}"),
        );
    } else if !pollers.is_empty() && lacks_restart(plugin.healthz) {
        let problem = format!("{polled}, and {product} found that port taken when it started");
        findings.refuse(Check::HealthChecks, problem, RESTART);
    }
    let targets = probes.iter().map(|it| &it.target);
    let node_ports = targets
        .filter(|it| it.kind == AddressKind::HealthCheck && it.address.port() != HEALTHZ_PORT);
    let services = BTreeSet::from_iter(node_ports.flat_map(|it| &it.service));
    if !services.is_empty() && lacks_restart(plugin.health_check_node_ports) {
        let problem = format!(
            "the health check node ports of {} would close, since {product} found them taken",
            some_of(services)
        );
        findings.refuse(Check::HealthChecks, problem, RESTART);
    }
}

/// Adds to the verdict of the probes. `served_elsewhere` is what the node's peer found.
pub fn judge(
    silent: &[Silence],
    served_elsewhere: &BTreeSet<Portal>,
    mut owner_of: impl FnMut(Portal, Origin) -> Owner,
    verdict: &mut Verdict,
) {
    let mut lost = Vec::new();
    for Silence {
        group, is_unserved, ..
    } in silent
    {
        let owner = owner_of(group.portal, group.origin);
        let phrase = format!("{group}{}", owner.in_brackets());
        let excuse = match owner {
            Owner::Nobody => "the Service has gone",
            Owner::Service { was_up: false, .. } => "the Service has lost its endpoints meanwhile",
            _ if *is_unserved || served_elsewhere.contains(&group.portal) => {
                lost.push(phrase);
                continue;
            }
            _ => "no other node could show that the Service answers",
        };
        let line = format!("{phrase} got no answer, but {excuse}");
        verdict.not_verified.push(line);
    }
    if !lost.is_empty() {
        verdict.problems.push(format!(
            "clients that were answered before the change get no answer now: {}",
            sample(lost, 5, "; ")
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::traffic::Source;
    use crate::rollout::traffic::comparison::Unanswered;
    use crate::rollout::traffic::tests::portal;
    use crate::rollout::verdict::tests::probes;

    const UP: bool = true;
    const DOWN: bool = false;

    fn service(was_up: bool) -> Owner {
        Owner::Service {
            name: "shop/web".into(),
            kind: AddressKind::Cluster,
            was_up,
        }
    }

    #[test]
    fn a_refusal_names_the_client_the_service_and_the_setting_unless_the_service_has_gone() {
        let client = |port| Client {
            source: Source::Outside([100, 64, 0, 7].into()),
            portal: portal(port),
            kind: AddressKind::Cluster,
            connections: 3,
        };
        let owner_of = |it: Portal| match it.port {
            80 => service(UP),
            _ => Owner::Nobody,
        };
        let mut findings = Findings::default();
        let found = check_clients(&[client(80), client(81)], "Cilium", owner_of, &mut findings);
        assert_eq!((found.len(), findings.refusals.len()), (1, 1));
        let refusal = findings.refusals[0].to_string();
        let words =
            "of host 100.64.0.7 to tcp 10.96.0.1:80 (shop/web). Set bpf.lbExternalClusterIP";
        assert!(refusal.contains(words), "{refusal}");
    }

    #[test]
    fn a_health_check_refuses_unless_the_replacement_will_answer_it() {
        use Takeover::*;
        let mut node_port = probes("shop/web");
        node_port[0].target.kind = AddressKind::HealthCheck;
        let poller = BTreeSet::from([IpAddr::from([192, 0, 2, 9])]);
        for (takeover, agent, of_10256, of_node_port) in [
            (Never, Agent::Restarts, 1, 0),
            (AfterRestart, Agent::Stays, 1, 1),
            (AfterRestart, Agent::Restarts, 0, 0),
            (ByItself, Agent::Stays, 0, 0),
        ] {
            let plugin = Traits {
                healthz: takeover,
                health_check_node_ports: takeover,
                ..Traits::default()
            };
            let refusals = |pollers, probes| {
                let mut findings = Findings::default();
                check_health_checks(pollers, probes, &plugin, agent, &mut findings);
                findings.refusals.len()
            };
            let nobody = BTreeSet::new();
            assert_eq!(refusals(&nobody, &[]), 0);
            assert_eq!(refusals(&poller, &[]), of_10256, "{takeover:?}");
            assert_eq!(refusals(&nobody, &node_port), of_node_port, "{takeover:?}");
        }
    }

    #[test]
    fn silence_fails_a_node_only_where_the_service_is_not_the_cause() {
        for (owner, is_unserved, answers_elsewhere, fails) in [
            (service(UP), true, false, true),
            (service(UP), false, true, true),
            (Owner::Unknown, true, false, true),
            (service(UP), false, false, false),
            (service(DOWN), true, true, false),
            (Owner::Nobody, true, false, false),
        ] {
            let silence = Silence {
                group: Unanswered {
                    origin: Origin::Host,
                    portal: portal(80),
                    sources: vec![Source::Host],
                    connections: 2,
                },
                kind: AddressKind::Cluster,
                is_unserved,
            };
            let elsewhere = BTreeSet::from_iter(answers_elsewhere.then_some(portal(80)));
            let mut verdict = Verdict::default();
            judge(&[silence], &elsewhere, |_, _| owner.clone(), &mut verdict);
            let found = (verdict.problems.len(), verdict.not_verified.len());
            assert_eq!(found, (fails.into(), (!fails).into()), "{verdict:?}");
        }
    }
}
