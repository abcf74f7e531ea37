//! Cilium's kube-proxy replacement.

mod settings;
mod wildcards;

use super::omission::{Affected, Effect};
use super::route::Route;
use super::{Agent, Obstacle, Product, Setup, workloads};
use crate::cluster::checks::program::{Program, Unreadable, is_true, items};
use crate::cluster::checks::some_of;
use crate::cluster::objects::{ApiKind, Node};
use crate::network_plugins::CILIUM;
use crate::proxy_config::port_of;
use crate::rollout::plugin::{HEALTHZ_PORT, Takeover};
use settings::Sources;

pub const NODE_CONFIGS: [ApiKind; 2] = [
    ApiKind::new("CiliumNodeConfig", "cilium.io/v2", "ciliumnodeconfigs"),
    ApiKind::new(
        "CiliumNodeConfig",
        "cilium.io/v2alpha1",
        "ciliumnodeconfigs",
    ),
];

pub const PRODUCT: Product = Product {
    plugin: &CILIUM,
    helper: Some("cilium-operator"),
    settings: &NODE_CONFIGS,
    optional_kinds: |_| workloads::KINDS.into(),
    config_maps: |agent| {
        let operators = agent.helpers.iter();
        let operators = operators.map(|operator| Sources::mounted(agent.cluster, *operator));
        let all: Vec<_> = operators.chain([agents_settings(agent)]).collect();
        all.iter().flat_map(Sources::config_maps).cloned().collect()
    },
    setup,
    varies_by_node: true,
    check_change: wildcards::check,
    check_restore: |_, _, _, _| {},
    how_to_turn_on: "Set kubeProxyReplacement=true in its chart, or in a CiliumNodeConfig \
                     for these nodes, and restart its pods. That breaks open connections to \
                     Services",
    how_to_route: "Set k8sServiceHost and k8sServicePort in Cilium's chart to the API server's own address",
};

const USUAL_NODE_PORTS: (u16, u16) = (30000, 32767);

/// The init container that merges the agent's configuration.
fn builder<'a>(agent: &Agent<'a>) -> Option<Program<'a>> {
    agent.beside(CILIUM.configurer?)
}

fn agents_settings<'a>(agent: &Agent<'a>) -> Sources<'a> {
    match builder(agent) {
        Some(builder) => Sources::merged(agent.cluster, agent.program, builder),
        None => Sources::mounted(agent.cluster, agent.program),
    }
}

fn setup(agent: &Agent, node: &Node) -> Result<Setup, Unreadable> {
    let settings = agents_settings(agent);
    let mut since = None;
    let mut read = |key: &str, default: &str| {
        let found = settings.get(key, node)?;
        since = since.max(found.as_ref().and_then(|setting| setting.since));
        Ok(found.map_or_else(|| default.to_owned(), |setting| setting.value))
    };
    let replacement = read("kube-proxy-replacement", "false")?;
    let mut setup = Setup {
        is_on: is_true(&replacement) || replacement.eq_ignore_ascii_case("strict"),
        restart_breaks_connections: true,
        retries_health_ports: !agent.is_before((1, 18)),
        ..Setup::default()
    };
    setup.omit_if(
        !read("k8s-service-proxy-name", "")?.is_empty(),
        Affected::All.since(
            "k8s-service-proxy-name is set",
            "Empty k8s.serviceProxyName in its chart",
        ),
    );
    setup.omit_if(
        !is_true(&read("enable-ipv4", "true")?),
        Affected::Ipv4.since("enable-ipv4 is false", "Set ipv4.enabled in its chart"),
    );
    setup.omit_if(
        !is_true(&read("enable-ipv6", "true")?),
        Affected::Ipv6.since("enable-ipv6 is false", "Set ipv6.enabled in its chart"),
    );
    setup.omit_if(
        !is_true(&read("enable-health-check-nodeport", "true")?),
        Affected::HealthCheckNodePort.since(
            "enable-health-check-nodeport is false, which leaves their health checks to kube-proxy",
            "Set nodePort.enableHealthCheck in its chart",
        ),
    );
    let has_sctp = is_true(&read("enable-sctp", "false")?);
    if has_sctp {
        setup.omissions.push(Affected::SctpToAnotherPort.since(
            "it cannot change the port of an SCTP packet",
            "Make targetPort equal to port",
        ));
        let doubt = Affected::Sctp.since(
            "its manual lists SCTP as unsupported with the replacement",
            "Try them on one node first",
        );
        setup.omissions.push(doubt.with(Effect::Doubtful));
    } else {
        setup.omissions.push(Affected::Sctp.since(
            "they use SCTP and enable-sctp is not true",
            "Set sctp.enabled in its chart",
        ));
    }
    let (first, last) = node_port_range(&read("node-port-range", "")?)?;
    setup
        .omissions
        .push(Affected::NodePortOutside(first, last).since(
            "their node ports are outside its node-port-range",
            "Set nodePort.range in its chart to the API server's --service-node-port-range",
        ));
    heed_annotations(&mut setup, node);
    heed_clients(&mut setup, agent, &mut read)?;
    // Turning the replacement on turns the socket balancer on, whatever bpf-lb-sock says.
    if !is_true(&read("bpf-lb-sock-hostns-only", "false")?) {
        // These two keep the translation of packets, which the socket balancer otherwise ends.
        let translates_packets = has_sctp || is_true(&read("enable-envoy-config", "false")?);
        heed_workloads(&mut setup, agent, node, translates_packets);
    }
    // It binds once, at its start.
    if port_of(&read("kube-proxy-replacement-healthz-bind-address", "")?) == Some(HEALTHZ_PORT) {
        setup.healthz = Takeover::AfterRestart;
    }
    setup.since = since;

    let builder = builder(agent);
    let builder = builder.map(|it| (it, Sources::at_start(agent.cluster, it)));
    let operators = agent.helpers.iter();
    let operators = operators.map(|it| (*it, Sources::mounted(agent.cluster, *it)));
    let own = [(agent.program, settings)].into_iter();
    for (program, settings) in own.chain(builder).chain(operators) {
        setup.need_route(agent, program, route(agent, program, &settings, node)?);
    }
    // The chart leaves it out only where the replacement is on for the whole cluster.
    if let Some(waiting) = agent.beside("wait-for-kube-proxy") {
        setup.obstacles.push(Obstacle {
            problem: format!("{} waits for kube-proxy", waiting.describe()),
            remedy: "Set waitForKubeProxy=false in Cilium's chart".into(),
        });
    }
    Ok(setup)
}

/// kube-proxy ignores them, and serves those Services whole on every node.
fn heed_annotations(setup: &mut Setup, node: &Node) {
    const NODE: &str = "service.cilium.io/node";
    const NODE_SELECTOR: &str = "service.cilium.io/node-selector";
    let remedy = "Take it off those Services, or skip this check if that is meant";
    setup.omissions.extend([
        Affected::SourceRangesDeniedBy("service.cilium.io/src-ranges-policy").since(
            "the annotation service.cilium.io/src-ranges-policy has it refuse the clients in \
             their loadBalancerSourceRanges, and admit all others",
            remedy,
        ),
        Affected::NarrowedToOneType("service.cilium.io/type").since(
            "the annotation service.cilium.io/type leaves them only one kind of address",
            remedy,
        ),
        Affected::ForOtherNodes([NODE, NODE_SELECTOR], node.label(NODE).map(Into::into)).since(
            "the annotation service.cilium.io/node keeps them to other nodes",
            remedy,
        ),
    ]);
    let doubt = Affected::Annotated(NODE_SELECTOR).since(
        "the annotation service.cilium.io/node-selector keeps them to the nodes that it selects",
        "Check that no other node needs them",
    );
    setup.omissions.push(doubt.with(Effect::Doubtful));
}

/// Where it serves a Service to other clients than kube-proxy does, or from other endpoints.
fn heed_clients(
    setup: &mut Setup,
    agent: &Agent,
    read: &mut impl FnMut(&str, &str) -> Result<String, Unreadable>,
) -> Result<(), Unreadable> {
    let far = Affected::Topology.since(
        "enable-service-topology is not true, so it ignores their trafficDistribution or \
         topology mode, and sends their traffic to every zone",
        "Set loadBalancer.serviceTopology=true in its chart",
    );
    let heeds_topology = is_true(&read("enable-service-topology", "false")?);
    setup.omit_if(!heeds_topology, far.with(Effect::Doubtful));

    let untranslated = Affected::ExternalAddressOffTheNodes.since(
        "for pods and nodes it translates an external IP only on a node that has that address",
        "If they use those addresses and no node holds them, set \
         bpf.disableExternalIPMitigation=true in its chart",
    );
    let translates_all = is_true(&read("disable-external-ip-mitigation", "false")?);
    setup.omit_if(!translates_all, untranslated.with(Effect::Doubtful));

    // From 1.19 it always checks them.
    let checks_ranges =
        !agent.is_before((1, 19)) || is_true(&read("enable-svc-source-range-check", "true")?);
    setup.omissions.push(match checks_ranges {
        true => Affected::SourceRanges
            .since(
                "it applies loadBalancerSourceRanges only to clients outside the cluster",
                "If pods must be kept out, use a NetworkPolicy",
            )
            .with(Effect::Doubtful),
        false => Affected::SourceRanges
            .since("enable-svc-source-range-check is false", "Set it to true")
            .with(Effect::Opened),
    });
    Ok(())
}

/// The chart writes it as `FIRST,LAST`.
fn node_port_range(text: &str) -> Result<(u16, u16), Unreadable> {
    let ports: Result<Vec<u16>, _> = items(text).map(str::parse).collect();
    match ports.as_deref() {
        Ok([]) => Ok(USUAL_NODE_PORTS),
        Ok(&[first, last]) => Ok((first, last)),
        _ => Err(Unreadable(format!(
            "node-port-range is {text:?}, which is not two ports"
        ))),
    }
}

/// For an agent that translates in the pods' own sockets.
fn heed_workloads(setup: &mut Setup, agent: &Agent, node: &Node, translates_packets: bool) {
    const REMEDY: &str = "Set socketLB.hostNamespaceOnly=true in its chart";
    let guests = agent.workloads().guests_on(node);
    if !translates_packets && !guests.is_empty() {
        let guests = some_of(guests);
        setup.obstacles.push(Obstacle {
            problem: format!(
                "Cilium would serve no Service to the guests of {guests}, since it translates \
                 only in the node's own sockets"
            ),
            remedy: REMEDY.into(),
        });
    }
    let behind_vpn = &agent.workloads().behind_vpn;
    if !translates_packets && !behind_vpn.is_empty() {
        setup.obstacles.push(Obstacle {
            problem: format!(
                "Tailscale's proxies forward packets to {}, and Cilium translates only in sockets",
                some_of(behind_vpn)
            ),
            remedy: REMEDY.into(),
        });
    }
    let bypassed = agent.workloads().bypassed_mesh(CILIUM.name, REMEDY);
    setup.warnings.extend(bypassed);
}

fn route(
    agent: &Agent,
    program: Program,
    settings: &Sources,
    node: &Node,
) -> Result<Route, Unreadable> {
    let read = |key| Ok(settings.get(key, node)?.unwrap_or_default().value);
    if !read("k8s-kubeconfig-path")?.is_empty() {
        return Ok(agent.routes().by_kubeconfig());
    }
    for key in ["k8s-api-server", "k8s-api-server-urls"] {
        let urls = read(key)?;
        if !urls.is_empty() {
            return Ok(agent.routes().by_any(items(&urls)));
        }
    }
    Ok(agent.routes().by_variable(program))
}
