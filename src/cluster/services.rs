//! The cluster's Services and their endpoints, as things to probe.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::Result;

use super::api::{Api, Forbidden, Query};
use super::objects::network_policy::{NETWORK_POLICY, NetworkPolicy};
use super::objects::service::{EndpointSlice, SERVICE_LABEL, Transport};
use super::objects::{ApiKind, NAMESPACE, SERVICE, Service};
use crate::rollout::first_sync::ClusterSize;
pub use crate::rollout::probe::sample::Sample;
use crate::rollout::probe::sample::{self, Address, Choice};
use crate::rollout::probe::{AddressKind, Probe, Protocol, Target};

const ENDPOINT_SLICE: ApiKind =
    ApiKind::new("EndpointSlice", "discovery.k8s.io/v1", "endpointslices");
const PROBE_ANNOTATION: &str = "unproxy.kube/probe";
const DNS_NAMES: [&str; 2] = ["kube-dns", "coredns"];
const API_SERVICE: (&str, &str) = ("default", "kubernetes");

pub fn sample(api: &Api, choice: &Choice) -> Result<Sample> {
    let (mut notes, mut unreadable) = (Vec::new(), BTreeSet::new());
    let objects = match unless_forbidden(api.list(&SERVICE.collection(None), &Query::default()))? {
        Some(objects) => objects,
        None => {
            notes.push("most Services: the kubeconfig's user may not list them".to_owned());
            by_name(api, choice, &mut unreadable)?
        }
    };
    let slices = unless_forbidden(api.list(&ENDPOINT_SLICE.collection(None), &Query::default()))?;
    let slices: Vec<EndpointSlice> = slices.unwrap_or_else(|| {
        let reason = "the kubeconfig's user may not list EndpointSlices";
        notes.push(format!("which Services have endpoints: {reason}"));
        Vec::new()
    });
    let mut by_service = BTreeMap::<_, Vec<_>>::new();
    for slice in &slices {
        let owner = (
            &slice.metadata.namespace,
            slice.metadata.label(SERVICE_LABEL),
        );
        by_service.entry(owner).or_default().push(slice);
    }
    let proxied = objects
        .iter()
        .filter(|service: &&Service| service.is_proxied());
    let size = ClusterSize {
        service_ports: proxied
            .map(|it| it.spec.ports.len())
            .sum::<usize>()
            .try_into()?,
        endpoints: slices
            .iter()
            .map(EndpointSlice::ready_on_all_ports)
            .sum::<usize>()
            .try_into()?,
    };
    if choice.wants_none() {
        return Ok(Sample {
            size,
            ..Sample::default()
        });
    }
    let policies = policies_by_namespace(api)?;
    // `kubernetes` always has a slice. With none at all, the cluster is older than 1.21.
    let read = |service: &Service| {
        let own = by_service.get(&(&service.metadata.namespace, Some(&*service.metadata.name)));
        let own = own.map_or(&[][..], Vec::as_slice);
        let (namespace, name) = (&*service.metadata.namespace, &*service.metadata.name);
        let mut beside = policies.get(namespace).into_iter().flatten();
        sample::Service {
            is_guarded: (namespace, name) != API_SERVICE
                && beside.any(|policy| policy.may_guard(service)),
            ..to_probe(service, (!slices.is_empty()).then_some(own), None)
        }
    };
    let mut sample = choice.sample(&objects.iter().map(read).collect::<Vec<_>>());
    sample.unknown.retain(|name| !unreadable.contains(name));
    sample.not_verified.extend(notes);
    sample.size = size;
    Ok(sample)
}

/// Where they may not be listed, no silence is put down to one.
fn policies_by_namespace(api: &Api) -> Result<BTreeMap<String, Vec<NetworkPolicy>>> {
    let listed = api.list::<NetworkPolicy>(&NETWORK_POLICY.collection(None), &Query::default());
    let mut policies = BTreeMap::<_, Vec<_>>::new();
    for policy in unless_forbidden(listed)?.into_iter().flatten() {
        let namespace = policy.metadata.namespace.clone();
        policies.entry(namespace).or_default().push(policy);
    }
    Ok(policies)
}

/// Services as they are now. Each is read once.
#[derive(Default)]
pub struct Endpoints(BTreeMap<String, Found>);

enum Found {
    Unknown,
    Deleted,
    Service(Box<Service>, Option<Vec<EndpointSlice>>),
}

impl Endpoints {
    /// Whether the probe of `node` has a ready endpoint to reach. True where that cannot be known.
    pub fn exist_for(&mut self, api: &Api, probe: &Probe, node: &str) -> bool {
        let target = &probe.target;
        let Some(name) = &target.service else {
            return true;
        };
        let found = self.0.entry(name.clone());
        let (object, slices) =
            match found.or_insert_with(|| read(api, name).unwrap_or(Found::Unknown)) {
                Found::Unknown => return true,
                Found::Deleted => return false,
                Found::Service(object, slices) => (object, slices),
            };
        let slices: Option<Vec<_>> = slices.as_ref().map(|it| it.iter().collect());
        let is_same = |now: &Target| {
            let (old, new) = (target.address, now.address);
            let has_moved = !now.kind.is_on_each_node() && old.ip() != new.ip();
            (now.kind, now.protocol) == (target.kind, target.protocol)
                && (old.is_ipv4(), old.port()) == (new.is_ipv4(), new.port())
                && !has_moved
        };
        let node = probe.needs_a_local_endpoint().then_some(node);
        let addresses = to_probe(object, slices.as_deref(), node).addresses;
        addresses
            .iter()
            .any(|it| is_same(&it.target) && it.endpoints != Some(0))
    }
}

fn read(api: &Api, service: &str) -> Result<Found> {
    let Some((namespace, name)) = service.split_once('/') else {
        return Ok(Found::Unknown);
    };
    let Some(object) = api.get(&SERVICE.at(namespace, name))? else {
        return Ok(Found::Deleted);
    };
    let mut slices = slices_of(api, (namespace, name))?;
    if slices.as_ref().is_some_and(Vec::is_empty)
        && slices_of(api, API_SERVICE)?.is_some_and(|it| it.is_empty())
    {
        slices = None;
    }
    Ok(Found::Service(object, slices))
}

/// `None` where they may not be listed.
pub fn slices_of(api: &Api, (namespace, name): (&str, &str)) -> Result<Option<Vec<EndpointSlice>>> {
    let selector = format!("{SERVICE_LABEL}={name}");
    let path = ENDPOINT_SLICE.collection(Some(namespace));
    unless_forbidden(api.list(&path, &Query::labelled(&selector)))
}

pub fn unless_forbidden<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is::<Forbidden>() => Ok(None),
        other => other.map(Some),
    }
}

/// The Services whose names are known without a list.
fn by_name(api: &Api, choice: &Choice, unreadable: &mut BTreeSet<String>) -> Result<Vec<Service>> {
    let named = choice.named().filter_map(|it| it.split_once('/'));
    let usual = DNS_NAMES.map(|name| (NAMESPACE, name));
    let mut found = Vec::new();
    for (namespace, name) in named
        .chain(usual)
        .chain([API_SERVICE])
        .collect::<BTreeSet<_>>()
    {
        match unless_forbidden(api.get::<Service>(&SERVICE.at(namespace, name)))? {
            Some(object) => found.extend(object),
            None => drop(unreadable.insert(format!("{namespace}/{name}"))),
        }
    }
    Ok(found)
}

/// With a `node`, only its endpoints count for the policy Local.
fn to_probe(
    service: &Service,
    slices: Option<&[&EndpointSlice]>,
    node: Option<&str>,
) -> sample::Service {
    let (metadata, spec) = (&service.metadata, &service.spec);
    let is_dns = |name: &str| DNS_NAMES.contains(&name);
    let mut found = sample::Service {
        name: service.full_name(),
        is_cluster_dns: metadata.namespace == NAMESPACE
            && (is_dns(&metadata.name) || metadata.label("k8s-app").is_some_and(is_dns)),
        declines: (service.annotation(PROBE_ANNOTATION))
            .is_some_and(|it| it.eq_ignore_ascii_case("false")),
        ..sample::Service::default()
    };
    let ways_in = ways_in(service);
    for port in spec.ports.iter().filter(|_| !ways_in.is_empty()) {
        let protocol = match (port.protocol, port.port) {
            (Transport::Tcp, _) => Protocol::Tcp,
            (Transport::Udp, 53) => Protocol::Dns,
            _ => {
                found.has_silent_ports = true;
                continue;
            }
        };
        for &(kind, ip) in &ways_in {
            let (policy, dialled) = match kind {
                AddressKind::Cluster => (&spec.internal_traffic_policy, Some(port.port)),
                AddressKind::NodePort => (&spec.external_traffic_policy, port.node_port),
                _ => (&spec.external_traffic_policy, Some(port.port)),
            };
            let Some(dialled) = dialled else { continue };
            let local = policy.as_deref() == Some("Local");
            let node = node.filter(|_| local);
            let behind = slices.map(|all| behind(all, &port.name, ip, node));
            let (endpoints, mut ports) = behind.map_or((None, Vec::new()), |it| (Some(it.0), it.1));
            ports.extend([port.port].into_iter().chain(port.target_number()));
            let target = Target {
                address: SocketAddr::new(ip, dialled),
                protocol,
                kind,
                service: Some(found.name.clone()),
                local,
                required: false,
            };
            found.addresses.push(Address {
                target,
                ports,
                endpoints,
            });
        }
    }
    found.addresses.extend(health_check(service, &ways_in));
    found
}

/// It answers with or without endpoints. A load balancer probes one family, so one will do.
fn health_check(service: &Service, ways_in: &[(AddressKind, IpAddr)]) -> Option<Address> {
    let (_, any) = ways_in.iter().find(|it| it.0 == AddressKind::NodePort)?;
    let target = Target {
        address: SocketAddr::new(*any, service.spec.health_check_node_port?),
        protocol: Protocol::Tcp,
        kind: AddressKind::HealthCheck,
        service: Some(service.full_name()),
        local: false,
        required: false,
    };
    Some(Address {
        target,
        ports: Vec::new(),
        endpoints: None,
    })
}

/// The addresses that kube-proxy translates for a Service.
fn ways_in(service: &Service) -> Vec<(AddressKind, IpAddr)> {
    if !service.is_proxied() {
        return Vec::new();
    }
    let own = BTreeSet::from_iter(service.cluster_addresses());
    // Behind source ranges it would drop the probe.
    let is_open = service.spec.load_balancer_source_ranges.is_empty();
    let balancers = service.balancer_addresses().filter(|_| is_open);
    let mut ways = Vec::from_iter(balancers.map(|ip| (AddressKind::LoadBalancer, ip)));
    ways.extend((service.external_addresses()).map(|ip| (AddressKind::External, ip)));
    ways.retain(|(_, ip)| own.iter().any(|own| own.is_ipv4() == ip.is_ipv4()));
    for ip in own {
        let any = match ip {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        ways.extend([(AddressKind::Cluster, ip), (AddressKind::NodePort, any)]);
    }
    ways
}

/// How many ready endpoints of the family of `ip` a named port has, and the pods' port numbers.
fn behind(
    slices: &[&EndpointSlice],
    port: &str,
    ip: IpAddr,
    node: Option<&str>,
) -> (usize, Vec<u16>) {
    let (mut count, mut numbers) = (0, Vec::new());
    for slice in slices {
        if let Some(port) = slice.port(port, ip) {
            count += slice.ready(node);
            numbers.extend(port.port.and_then(|it| u16::try_from(it).ok()));
        }
    }
    (count, numbers)
}
