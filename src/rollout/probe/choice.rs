//! Which probes a node gets.

use std::net::SocketAddr;

use super::{AddressKind, Origin, Probe, Protocol, Target};
use crate::rollout::operation::Operation;
use crate::rollout::plugin::{HEALTHZ_PORT, Takeover};
use crate::rollout::progress::Change;
use crate::rollout::run::{NodeSpec, Run};
use crate::rollout::settings::{ProbeAddress, Settings};

/// All that is tried for a node: the operator's targets, then the sample.
pub fn all(run: &Run, spec: &NodeSpec, settings: &Settings) -> Vec<Probe> {
    let given = |address, kind| Target {
        address,
        protocol: Protocol::Tcp,
        kind,
        service: None,
        local: false,
        required: true,
    };
    let addresses = settings.addresses.iter();
    let addresses = addresses.filter_map(|address| match address {
        ProbeAddress::ApiService => run.api_service,
        ProbeAddress::Given(address) => Some(*address),
    });
    let mut targets: Vec<_> = addresses
        .map(|it| given(it, AddressKind::Cluster))
        .collect();
    if let (Some(own), Some(port)) = (spec.addresses.first(), settings.node_port) {
        let kind = match port {
            HEALTHZ_PORT => AddressKind::HealthCheck,
            _ => AddressKind::NodePort,
        };
        targets.push(given(SocketAddr::new(*own, port), kind));
    }
    let is_handed_over =
        run.operation == Operation::Remove && spec.plugin.healthz != Takeover::Never;
    if let Some(own) = spec
        .addresses
        .first()
        .filter(|_| is_handed_over && settings.node_port != Some(HEALTHZ_PORT))
    {
        targets.push(Target {
            required: spec.is_polled,
            ..given(
                SocketAddr::new(*own, HEALTHZ_PORT),
                AddressKind::HealthCheck,
            )
        });
    }
    let own_count = targets.len();
    let sample = run.samples.get(spec.sample).into_iter();
    for mut target in sample.flat_map(|it| it.targets.iter().cloned()) {
        if target.kind.is_on_each_node() {
            let mut own = spec.addresses.iter();
            match own.find(|it| it.is_ipv4() == target.address.is_ipv4()) {
                Some(own) => target.address.set_ip(*own),
                None => continue,
            }
        }
        let is_same =
            |it: &&mut Target| (it.address, it.protocol) == (target.address, target.protocol);
        match targets[..own_count].iter_mut().find(is_same) {
            Some(own) if target.kind == AddressKind::HealthCheck => {
                *own = Target {
                    required: true,
                    ..target
                }
            }
            Some(own) => own.service = target.service,
            None => targets.push(target),
        }
    }
    let is_health_check = |it: &Target| it.kind == AddressKind::HealthCheck;
    targets.sort_by_key(is_health_check);
    let mut probes = Vec::new();
    for target in targets {
        let is_node_port = target.kind.is_on_each_node();
        let pod = (!is_health_check(&target)).then_some(Origin::Pod);
        let is_to_compare = spec.progress.is_cut_off() && target.is_everywhere();
        let peer =
            ((is_node_port || is_to_compare) && !spec.peers.is_empty()).then_some(Origin::Peer);
        for origin in [Origin::Host].into_iter().chain(pod).chain(peer) {
            let mut target = target.clone();
            // A network policy may keep any pod from it.
            target.required &= origin == Origin::Host || origin == Origin::Peer && is_node_port;
            probes.push(Probe { origin, target });
        }
    }
    probes
}

/// What is tried after the change. A restore may have ended an outage, in which nothing answered,
/// so it tries more than what must answer.
pub fn after_the_change(run: &Run, spec: &NodeSpec, settings: &Settings) -> Vec<Probe> {
    if spec.change != Some(Change::Restore) {
        return spec.verify.probes.clone();
    }
    let mut probes = all(run, spec, settings);
    probes.retain(|it| it.origin != Origin::Peer || !it.target.is_everywhere());
    probes
}
