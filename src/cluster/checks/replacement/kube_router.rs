//! kube-router's service proxy. It has flags only.

use super::omission::{Affected, Effect, Omission, ranges};
use super::{Agent, Check, Findings, Product, Setup};
use crate::cluster::checks::program::Unreadable;
use crate::cluster::objects::Node;
use crate::network_plugins::KUBE_ROUTER;
use crate::ownership::Mode;
use crate::rollout::listed;

const HAIRPIN: &str = "kube-router.io/service.hairpin";
const SKIPS_BALANCER: &str = "kube-router.io/service.skiplbips";

pub const PRODUCT: Product = Product {
    plugin: &KUBE_ROUTER,
    helper: None,
    settings: &[],
    optional_kinds: |_| Vec::new(),
    config_maps: |_| Vec::new(),
    setup,
    varies_by_node: false,
    check_change: check_hairpin,
    check_restore: |_, _, _, _| {},
    how_to_turn_on: "Start it with --run-service-proxy=true",
    how_to_route: "Give kube-router a --kubeconfig or --master with the API server's own address",
};

fn setup(agent: &Agent, _: &Node) -> Result<Setup, Unreadable> {
    let program = agent.program;
    let is_on = |flag| program.switch(flag) == Some(true);
    let is_off = |flag| program.switch(flag) == Some(false);
    let is_before = |release| agent.is_before(release);
    let mut setup = Setup {
        is_on: !is_off("run-service-proxy"),
        ..Setup::default()
    };
    if !is_before((2, 8)) && !is_off("strict-external-ip-validation") {
        let external = ranges(program.list("service-external-ip-range"));
        let balancers = ranges(program.list("loadbalancer-ip-range"));
        setup.omissions.extend([
            Affected::ExternalAddressOutside(external).since(
                "their external IPs are in no --service-external-ip-range",
                "Give it those ranges, or --strict-external-ip-validation=false",
            ),
            Affected::BalancerAddressOutside(balancers).since(
                "their balancers' addresses are in no --loadbalancer-ip-range",
                "Give it those ranges, or --strict-external-ip-validation=false",
            ),
        ]);
    }
    let skipped = Affected::BalancerAddressAndAnnotation(SKIPS_BALANCER).since(
        "the annotation kube-router.io/service.skiplbips leaves out their balancers' addresses",
        "Take it off those Services",
    );
    setup.omissions.push(skipped);
    setup.omit_if(
        is_before((2, 8)),
        Affected::Sctp.since("it has no SCTP before 2.8", "Upgrade kube-router"),
    );
    setup.omit_if(
        is_off("enable-ipv4"),
        Affected::Ipv4.since("--enable-ipv4 is false", "Set it to true"),
    );
    setup.omit_if(
        !program.switch("enable-ipv6").unwrap_or(is_before((2, 0))),
        Affected::Ipv6.since("--enable-ipv6 is not set", "Set it"),
    );
    setup.omissions.push(Omission::ignored_source_ranges());
    let on_one_address = Affected::NodePort.since(
        "their node ports answer only on a node's primary address",
        "For its other addresses, set --nodeport-bindon-all-ip",
    );
    setup.omit_if(
        !is_on("nodeport-bindon-all-ip"),
        on_one_address.with(Effect::Doubtful),
    );
    let flag = |name| program.flag(name).filter(|value| !value.is_empty());
    let route = match (flag("master"), flag("kubeconfig")) {
        (Some(server), _) => agent.routes().by_url(&server),
        (None, Some(_)) => agent.routes().by_kubeconfig(),
        (None, None) => agent.routes().by_variable(program),
    };
    setup.need_route(agent, program, route);
    Ok(setup)
}

pub fn serves(agent: &Agent) -> bool {
    agent.is(&PRODUCT) && agent.program.switch("run-service-proxy") != Some(false)
}

/// kube-proxy's rules come first, so this shows only once they are gone.
fn check_hairpin(agent: &Agent, _: Option<Mode>, to: Option<Mode>, findings: &mut Findings) {
    if to.is_some() || !serves(agent) || agent.program.switch("hairpin-mode") == Some(true) {
        return;
    }
    let lacking = agent
        .cluster
        .proxied()
        .filter(|it| it.annotation(HAIRPIN).is_none());
    let of_pods = lacking.filter(|it| !it.spec.selector.is_empty());
    if let Some(names) = listed(of_pods.map(|it| it.full_name())) {
        findings.refuse(
            Check::Hairpin,
            format!("with kube-router, a pod of {names} would get no answer when its own Service sends it to itself"),
            format!("Start kube-router with --hairpin-mode. Or annotate the Services that need it with {HAIRPIN}, and skip this check"),
        );
    }
}
