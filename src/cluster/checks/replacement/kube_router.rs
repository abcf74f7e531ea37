//! kube-router's service proxy. It has flags only.

use serde_json::Value;

use super::omission::{Services, ranges};
use super::{Agent, Product, Setup};
use crate::cluster::checks::program::Unreadable;
use crate::cluster::objects::{Object, pod};

const SKIPS_BALANCER: &str = "kube-router.io/service.skiplbips";

pub const PRODUCT: Product = Product {
    name: "kube-router",
    container: "kube-router",
    helper: None,
    config_maps: |_| Vec::new(),
    setup,
    varies_by_node: false,
    how_to_turn_on: "Start it with --run-service-proxy=true",
    how_to_route: "Give kube-router a --kubeconfig or --master with the API server's own address",
};

fn setup(agent: &Agent, _: &Value) -> Result<Setup, Unreadable> {
    let program = agent.program;
    let is_on = |flag, default| program.switch(flag).unwrap_or(default);
    // Its own manifests name no tag, and so run the newest.
    let release = pod::image_release(program.container.text("/image"));
    let is_before = |other| release.is_some_and(|it| it < other);
    let mut setup = Setup {
        is_on: is_on("run-service-proxy", true),
        ..Setup::default()
    };
    if !is_before((2, 8)) && is_on("strict-external-ip-validation", true) {
        let external = ranges(program.list("service-external-ip-range"));
        let balancers = ranges(program.list("loadbalancer-ip-range"));
        setup.omissions.extend([
            Services::ExternalAddressOutside(external).since(
                "their external IPs are in no --service-external-ip-range",
                "Give it those ranges, or --strict-external-ip-validation=false",
            ),
            Services::BalancerAddressOutside(balancers).since(
                "their balancers' addresses are in no --loadbalancer-ip-range",
                "Give it those ranges, or --strict-external-ip-validation=false",
            ),
        ]);
    }
    let skipped = Services::BalancerAddressAndAnnotation(SKIPS_BALANCER).since(
        "the annotation kube-router.io/service.skiplbips leaves out their balancers' addresses",
        "Take it off those Services",
    );
    setup.omissions.push(skipped);
    setup.omit_if(
        is_before((2, 8)),
        Services::Sctp.since("it has no SCTP before 2.8", "Upgrade kube-router"),
    );
    setup.omit_if(
        !is_on("enable-ipv4", true),
        Services::Ipv4.since("--enable-ipv4 is false", "Set it to true"),
    );
    setup.omit_if(
        !is_on("enable-ipv6", is_before((2, 0))),
        Services::Ipv6.since("--enable-ipv6 is not set", "Set it"),
    );
    if !is_on("nodeport-bindon-all-ip", false) {
        setup.doubts.push(Services::NodePort.since(
            "their node ports answer only on a node's primary address",
            "For its other addresses, set --nodeport-bindon-all-ip",
        ));
    }
    let flag = |name| program.flag(name).filter(|it| !it.is_empty());
    let has_route = match (flag("master"), flag("kubeconfig")) {
        (Some(server), _) => agent.routes().by_url(&server),
        (None, Some(_)) => agent.routes().by_kubeconfig(),
        (None, None) => agent.routes().by_variable(program),
    };
    setup.need_route(agent, program, has_route);
    Ok(setup)
}
