//! Which of a cluster's Service addresses are probed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{AddressKind, Origin, Probe, Protocol, Target};
use crate::rollout::first_sync::ClusterSize;
use crate::rollout::some_of;

const DEFAULT_OF_EACH_KIND: usize = 2;
const API_SERVICE: &str = "default/kubernetes";
const DNS_PORT: u16 = 53;

/// What the operator asked for.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    of_each_kind: usize,
    named: BTreeSet<String>,
    skipped: BTreeSet<String>,
    skipped_ports: BTreeSet<u16>,
    /// With each address, the cluster IPs that lead to the same pods.
    adds_cluster_ips: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub targets: Vec<Target>,
    pub not_verified: Vec<String>,
    /// Named, but there is no such Service.
    pub unknown: Vec<String>,
    /// The addresses that the operator wants no probe to try.
    pub spared: BTreeSet<SocketAddr>,
    /// Of all Services, sampled or not.
    pub size: ClusterSize,
    /// The sampled Services whose pods a NetworkPolicy may close to the nodes.
    pub guarded: BTreeSet<String>,
    /// For `verify`: the places in `targets` of those that lead to one port of one Service.
    pub ways_to_the_same_pods: Vec<Vec<usize>>,
}

impl Sample {
    /// A node always reaches its own pods, so such a Service answers on some nodes and not on
    /// others. No policy is meant to keep the cluster's pods from DNS.
    pub fn may_shut_out(&self, Probe { origin, target }: &Probe) -> bool {
        target
            .service
            .as_ref()
            .is_some_and(|it| self.guarded.contains(it))
            && target.kind != AddressKind::HealthCheck
            && (*origin, target.protocol) != (Origin::Pod, Protocol::Dns)
    }

    /// Each way in, with a number that it shares with the other ways to the same pods.
    pub fn same_pods(&self) -> impl Iterator<Item = ((SocketAddr, Protocol), usize)> {
        let groups = self.ways_to_the_same_pods.iter().enumerate();
        groups.flat_map(move |(number, places)| {
            let targets = places.iter().map(|place| &self.targets[*place]);
            targets.map(move |target| ((target.address, target.protocol), number))
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Service {
    /// `namespace/name`.
    pub name: String,
    pub is_cluster_dns: bool,
    /// Its annotation leaves it out.
    pub declines: bool,
    /// An ingress NetworkPolicy may apply to its pods.
    pub is_guarded: bool,
    /// None if kube-proxy does not serve it.
    pub addresses: Vec<Address>,
    /// It has a port for SCTP, or for UDP that is not DNS.
    pub has_silent_ports: bool,
}

/// One way in to one port of a Service.
#[derive(Clone, Debug)]
pub struct Address {
    pub target: Target,
    /// The Service's port and the pods'.
    pub ports: Vec<u16>,
    /// How many are ready. `None` where that is not known.
    pub endpoints: Option<usize>,
}

impl Sample {
    pub fn spares(&self, address: SocketAddr, kind: AddressKind) -> bool {
        let is_its_node_port =
            |spared: &SocketAddr| spared.ip().is_unspecified() && spared.port() == address.port();
        self.spared.contains(&address)
            || kind == AddressKind::NodePort && self.spared.iter().any(is_its_node_port)
    }
}

impl Choice {
    /// The values of `unproxy_probe_services` and `unproxy_probe_skip_services`.
    pub fn parse(services: &[&str], skipped: &[&str]) -> Result<Self, String> {
        let (mut amounts, mut named) = (BTreeSet::new(), BTreeSet::new());
        for word in words(services) {
            match word.parse() {
                Ok(amount) => amounts.insert(amount),
                Err(_) if word == "all" => amounts.insert(usize::MAX),
                Err(_) if is_name(&word) => named.insert(word),
                Err(_) => {
                    return Err(format!(
                        "unproxy_probe_services: {word:?} is not a number, `all` or namespace/name"
                    ));
                }
            };
        }
        if amounts.len() > 1 {
            return Err("unproxy_probe_services takes one number, or `all`".into());
        }
        let unless_given = if named.is_empty() {
            DEFAULT_OF_EACH_KIND
        } else {
            0
        };
        let mut choice = Self {
            of_each_kind: amounts.pop_first().unwrap_or(unless_given),
            named,
            skipped: BTreeSet::new(),
            skipped_ports: BTreeSet::new(),
            adds_cluster_ips: false,
        };
        for word in words(skipped) {
            match word.parse() {
                Ok(port @ 1..) => choice.skipped_ports.insert(port),
                _ if choice.named.contains(&word) => {
                    return Err(format!(
                        "{word} is in both unproxy_probe_services and unproxy_probe_skip_services"
                    ));
                }
                _ if is_name(&word) => choice.skipped.insert(word),
                _ => {
                    return Err(format!(
                        "unproxy_probe_skip_services: {word:?} is not a port or namespace/name"
                    ));
                }
            };
        }
        Ok(choice)
    }

    /// For `verify`, which has no earlier probes to tell a dead way in from dead pods.
    pub fn with_cluster_ips(self) -> Self {
        Self {
            adds_cluster_ips: true,
            ..self
        }
    }

    pub fn wants_none(&self) -> bool {
        self.of_each_kind == 0 && self.named.is_empty()
    }

    pub fn named(&self) -> impl Iterator<Item = &str> {
        self.named.iter().map(String::as_str)
    }

    /// The same for the same Services, in whatever order they come.
    pub fn sample(&self, services: &[Service]) -> Sample {
        if self.wants_none() {
            return Sample::default();
        }
        let mut targets = BTreeSet::new();
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        let (mut unknown, mut left_out) = (self.named.clone(), BTreeSet::new());
        for service in services {
            let is_named = unknown.remove(&service.name);
            let allowed: Vec<_> = self.allowed(service).collect();
            if is_named && allowed.is_empty() {
                left_out.insert(&service.name);
            }
            for address in allowed {
                let mut target = address.target.clone();
                if is_named {
                    // With the policy Local, most nodes have nothing to answer with.
                    target.required = !target.local;
                    targets.insert(target);
                } else if is_vital(service, &target) {
                    targets.insert(target);
                } else if address.endpoints != Some(0) {
                    let kind = (target.address.is_ipv4(), target.protocol, target.kind);
                    let alike = kinds.entry((kind, target.local)).or_default();
                    alike.push((service, address));
                }
            }
        }
        for addresses in kinds.into_values() {
            targets.extend(self.pick(addresses).map(|it| it.target.clone()));
        }
        let sampled = BTreeSet::from_iter(targets.iter().filter_map(|it| it.service.clone()));
        let sampled = services.iter().filter(|it| sampled.contains(&it.name));
        let mut groups = Vec::new();
        for service in sampled.clone().filter(|_| self.adds_cluster_ips) {
            groups.extend(self.add_cluster_ips(service, &mut targets));
        }
        let targets = Vec::from_iter(targets);
        let places = |group: Vec<Target>| {
            let found = group.iter().flat_map(|way| targets.binary_search(way));
            found.collect()
        };
        let mut ways_to_the_same_pods = Vec::from_iter(groups.into_iter().map(places));
        ways_to_the_same_pods.sort();
        let guarded = sampled.filter(|it| it.is_guarded);

        let is_wanted = |it: &&Service| self.of_each_kind > 0 || self.named.contains(&it.name);
        let silent = services
            .iter()
            .filter(is_wanted)
            .filter(|it| it.has_silent_ports);
        let silent = silent.map(|it| &it.name).collect();
        let lines = [
            (
                left_out,
                "left out, or without an address that kube-proxy serves and that can be probed",
            ),
            (silent, "SCTP, and UDP other than DNS, cannot be probed"),
        ];
        let lines = lines.into_iter().filter(|(names, _)| !names.is_empty());
        Sample {
            size: ClusterSize::default(),
            targets,
            guarded: guarded.map(|it| it.name.clone()).collect(),
            ways_to_the_same_pods,
            not_verified: lines
                .map(|(names, why)| format!("{}: {why}", some_of(names)))
                .collect(),
            unknown: unknown.into_iter().collect(),
            spared: services.iter().flat_map(|it| self.spared(it)).collect(),
        }
    }

    /// Returns the targets of each of the Service's ports that has any.
    fn add_cluster_ips(
        &self,
        service: &Service,
        targets: &mut BTreeSet<Target>,
    ) -> Vec<Vec<Target>> {
        let mut by_port = BTreeMap::<_, Vec<_>>::new();
        for address in self.allowed(service).filter(|it| it.endpoints != Some(0)) {
            let port = (address.target.protocol, &address.ports);
            by_port
                .entry(port)
                .or_default()
                .push(address.target.clone());
        }
        let mut groups = Vec::from_iter(by_port.into_values());
        groups.retain(|ways| ways.iter().any(|way| targets.contains(way)));
        let ways = groups.iter().flatten();
        targets.extend(ways.filter(|it| it.kind == AddressKind::Cluster).cloned());
        groups
    }

    fn spared(&self, service: &Service) -> Vec<SocketAddr> {
        let allowed = BTreeSet::from_iter(self.allowed(service).map(|it| it.target.address));
        let all = service.addresses.iter().map(|it| it.target.address);
        all.filter(|it| !allowed.contains(it)).collect()
    }

    fn allowed<'a>(&self, service: &'a Service) -> impl Iterator<Item = &'a Address> {
        let is_skipped = service.declines || self.skipped.contains(&service.name);
        service.addresses.iter().filter(move |address| {
            let mut ports = address
                .ports
                .iter()
                .copied()
                .chain([address.target.address.port()]);
            !is_skipped && !ports.any(|port| self.skipped_ports.contains(&port))
        })
    }

    /// Of one kind: one address each of so many Services, or all there are.
    fn pick<'a>(
        &self,
        mut ways: Vec<(&Service, &'a Address)>,
    ) -> impl Iterator<Item = &'a Address> {
        ways.sort_by_key(|&(service, address)| {
            let target = &address.target;
            // Without a NetworkPolicy it answers on more nodes. With the policy Local, more endpoints do.
            let reach = address.endpoints.filter(|_| target.local);
            (
                service.is_guarded,
                Reverse(reach),
                &target.service,
                target.address,
            )
        });
        let (mut seen, takes_all) = (BTreeSet::new(), self.of_each_kind == usize::MAX);
        ways.retain(|(_, address)| takes_all || seen.insert(&address.target.service));
        let addresses = ways.into_iter().map(|(_, address)| address);
        addresses.take(self.of_each_kind)
    }
}

/// In every sample, and beside its count.
fn is_vital(service: &Service, target: &Target) -> bool {
    let is_dns = service.is_cluster_dns && target.address.port() == DNS_PORT;
    target.kind == AddressKind::HealthCheck
        || target.kind == AddressKind::Cluster && (is_dns || service.name == API_SERVICE)
}

fn words(items: &[&str]) -> impl Iterator<Item = String> {
    let words = items.iter().flat_map(|it| it.split([',', ' ', '\t', '\n']));
    words.filter(|it| !it.is_empty()).map(str::to_lowercase)
}

fn is_name(word: &str) -> bool {
    let is_label = |part: &str| {
        !part.is_empty()
            && part
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    word.split_once('/')
        .is_some_and(|(namespace, name)| is_label(namespace) && is_label(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(name: &str, addresses: &[&str], change: fn(&mut Address)) -> Service {
        let address = |text: &&str| {
            let target = Target {
                address: text.parse().unwrap(),
                protocol: [Protocol::Tcp, Protocol::Dns][usize::from(text.ends_with(":53"))],
                kind: AddressKind::Cluster,
                service: Some(name.into()),
                local: false,
                required: false,
            };
            let (ports, endpoints) = (Vec::new(), Some(1));
            let mut address = Address {
                target,
                ports,
                endpoints,
            };
            change(&mut address);
            address
        };
        Service {
            name: name.into(),
            is_cluster_dns: name == "z/dns",
            declines: name == "a/shy",
            is_guarded: name == "a/guarded",
            addresses: addresses.iter().map(address).collect(),
            has_silent_ports: name == "a/syslog",
        }
    }

    fn sample(services: &str, skipped: &str) -> Sample {
        let mut cluster = vec![
            service(API_SERVICE, &["10.0.0.1:443"], |_| {}),
            service("z/dns", &["10.0.0.2:53", "10.0.0.2:9153"], |_| {}),
            service("a/empty", &["10.0.0.3:80"], |it| it.endpoints = Some(0)),
            service("a/shy", &["10.0.0.4:80"], |_| {}),
            service("b/db", &["10.0.0.5:13306"], |it| it.ports = vec![3306]),
            service(
                "c/web",
                &["10.0.0.6:80", "10.0.0.6:81", "[fd00::6]:80"],
                |_| {},
            ),
            service("d/web", &["10.0.0.7:80"], |it| it.endpoints = None),
            service("e/few", &["10.0.0.8:80"], |it| it.target.local = true),
            service("f/many", &["10.0.0.9:80"], |address| {
                (address.target.local, address.endpoints) = (true, Some(9));
            }),
            service("a/syslog", &[], |_| {}),
        ];
        let choice = Choice::parse(&[services], &[skipped]).unwrap();
        let sample = choice.sample(&cluster);
        cluster.reverse();
        assert_eq!(choice.sample(&cluster), sample);
        sample
    }

    #[test]
    fn each_choice_gives_its_targets() {
        for (services, skipped, expected) in [
            ("0", "", ""),
            ("1", "", "1:443 2:53 5:13306 9:80 6]:80"),
            ("1", "3306, z/dns", "1:443 6:80 9:80 6]:80"),
            ("", "3306", "1:443 2:53 6:80 7:80 8:80 9:80 6]:80"),
            (
                "ALL",
                "81 c/nothing",
                "1:443 2:53 2:9153 5:13306 6:80 7:80 8:80 9:80 6]:80",
            ),
            ("a/empty, e/few", "", "1:443 2:53 3:80! 8:80"),
            ("1 c/web", "b/db", "1:443 2:53 6:80! 6:81! 7:80 9:80 6]:80!"),
        ] {
            let short = |target: &Target| {
                let address = target.address.to_string();
                let end = address.replace("10.0.0.", "").replace("[fd00::", "");
                end + if target.required { "!" } else { "" }
            };
            let found: Vec<_> = sample(services, skipped)
                .targets
                .iter()
                .map(short)
                .collect();
            assert_eq!(
                found.join(" "),
                expected,
                "{services:?} without {skipped:?}"
            );
        }
    }

    #[test]
    fn verify_gets_the_cluster_ips_of_each_sampled_port_and_prefers_unguarded_services() {
        let ways = [
            "10.0.0.2:80",
            "[fd00::2]:80",
            "0.0.0.0:30080",
            "10.0.0.2:81",
        ];
        let with_node_port = service("c/web", &ways, |address| {
            let port = address.target.address.port();
            address.ports = vec![port % 30_000];
            if port > 30_000 {
                address.target.kind = AddressKind::NodePort;
            }
        });
        let cluster = [
            service("a/guarded", &["10.0.0.3:80"], |_| {}),
            service("b/first", &["10.0.0.1:80"], |_| {}),
            with_node_port,
        ];
        let choice = |amount| Choice::parse(&[amount], &[]).unwrap();
        let sample = choice("1").with_cluster_ips().sample(&cluster);
        let ways = sample
            .same_pods()
            .map(|((way, _), pods)| format!("{way}={pods}"));
        assert_eq!(
            some_of(ways),
            "10.0.0.1:80=0, 10.0.0.2:80=1, [fd00::2]:80=1, 0.0.0.0:30080=1"
        );
        assert_eq!((sample.targets.len(), sample.guarded.len()), (4, 0));
        assert_eq!(choice("1").sample(&cluster).targets.len(), 3);
        assert_eq!(some_of(choice("3").sample(&cluster).guarded), "a/guarded");
    }

    #[test]
    fn it_says_what_it_cannot_probe() {
        let named = sample("a/shy b/db c/nothing", "3306");
        assert_eq!(named.unknown, ["c/nothing"]);
        let spared = Vec::from_iter(named.spared.iter().map(ToString::to_string));
        assert_eq!(spared, ["10.0.0.4:80", "10.0.0.5:13306"]);
        assert!(matches!(&named.not_verified[..], [it] if it.starts_with("a/shy, b/db: left out")));
        let line = "a/syslog: SCTP, and UDP other than DNS, cannot be probed";
        assert_eq!(sample("", "").not_verified, [line]);
    }

    #[test]
    fn bad_values_are_named() {
        for (services, skipped, words) in [
            ("web", "", "\"web\" is not a number"),
            ("-1", "", "\"-1\" is not"),
            ("a/b/c", "", "\"a/b/c\" is not"),
            ("../x", "", "\"../x\" is not"),
            ("1 all", "", "takes one number"),
            ("", "0", "\"0\" is not a port"),
            ("", "65536", "\"65536\" is not a port"),
            ("a/b", "A/B", "a/b is in both"),
        ] {
            let error = Choice::parse(&[services], &[skipped]).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
