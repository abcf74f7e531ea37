//! From 1.19 Cilium drops what comes for a load balancer IP on a port that no Service has there. That
//! begins when its replacement is turned on, which a run may do by restarting it, and cannot undo.

use super::agents_settings;
use crate::cluster::checks::program::is_true;
use crate::cluster::checks::replacement::Agent;
use crate::cluster::checks::shared_addresses::Taken;
use crate::cluster::checks::{Check, Findings};
use crate::cluster::objects::{Node, Service};
use crate::ownership::Mode;

const OWN_CLASSES: [&str; 2] = ["io.cilium/bgp-control-plane", "io.cilium/l2-announcer"];
/// The patch release of 1.19 from which it spares the addresses that its own node has.
const SPARES_THE_NODE: u32 = 5;
const CAUSE: &str = "Cilium drops all that comes for a load balancer IP on other ports than its \
                     Services'";
const REMEDY: &str = "Give those Services addresses of their own. Or, if Cilium does not allocate \
                      them, set defaultLBServiceIPAM=none in its chart";

pub fn check(agent: &Agent, _: Option<Mode>, to: Option<Mode>, findings: &mut Findings) {
    let settings = agents_settings(agent);
    // Another check reports a setting that cannot be read.
    let is_anywhere = |key, holds: fn(&str) -> bool| {
        let mut values = agent.nodes().map(|node| settings.get(key, node).ok()?);
        values.any(|found| found.is_none_or(|setting| holds(&setting.value)))
    };
    if to.is_some()
        || agent.is_before((1, 19))
        || !is_anywhere("bpf-lb-enable-wildcard-entries", is_true)
    {
        return;
    }
    let takes_classless = is_anywhere("default-lb-service-ipam", |ipam| ipam == "lbipam");
    let taken = Taken::new(agent.cluster, |service: &Service| {
        let class = service.spec.load_balancer_class.as_deref();
        let is_its = class.map_or(takes_classless, |class| OWN_CLASSES.contains(&class));
        service.balancer_addresses().filter(move |_| is_its)
    });
    let spares_none = agent.is_before((1, 20))
        && (agent.patch_release()).is_some_and(|patch| patch < SPARES_THE_NODE);
    let of_api = (taken.of_the_api_server()).or_else(|| taken.perhaps_of_the_api_server());
    if spares_none {
        let of_nodes = taken.of_nodes(&Node::OWN_ADDRESSES);
        for (holder, clashes) in [("a Node", of_nodes), ("the API server", of_api)] {
            let Some(clashes) = clashes else { continue };
            findings.refuse(
                Check::ServiceAddresses,
                format!(
                    "{CAUSE}, so it would cut off {holder}, whose address a Service has: {clashes}"
                ),
                format!("{REMEDY}. From 1.19.{SPARES_THE_NODE} it spares a node's own addresses"),
            );
        }
    } else if let Some(clashes) = of_api {
        // Whether it also spares an address that floats between nodes is not known.
        findings.warn(format!(
            "{CAUSE}, and may cut off the API server, whose address a Service has: {clashes}. \
             {REMEDY}."
        ));
    }
}
