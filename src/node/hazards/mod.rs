//! What a removal or a switch of mode would break on this node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::options::CIDRS;
use super::proxy::{Proxy, Status};
use crate::ansible::{Kind, Opt};
use crate::model::Node;
use crate::ownership::{Mode, accepts};
use crate::rollout::check::{Check, Findings};

pub const NODE_ADDRESSES: Opt = Opt::new(
    "node_addresses",
    Kind::List(|text| match text.parse::<IpAddr>() {
        Ok(_) => Ok(()),
        Err(_) => Err("is not an IP address".into()),
    }),
    "[]",
    "The Node's primary addresses, on which nftables mode serves node ports.",
);
pub const POD_CIDRS: Opt = Opt::new(
    "pod_cidrs",
    CIDRS,
    "[]",
    "The pods' ranges. By default the running kube-proxy's clusterCIDR.",
);

/// For `remove`, and for a switch to each mode.
pub fn find(node: &Node, proxies: &[(Status, Proxy)]) -> BTreeMap<&'static str, Findings> {
    let running = proxies.iter().find_map(|(status, _)| status.mode);
    let judge = |target: Option<Mode>| {
        let mut findings = Findings::default();
        if matches!(target, None | Some(Mode::Nftables)) && (target.is_none() || target != running)
        {
            for table in &node.tables {
                for problem in accepts::relied_on(node, table, |_| true) {
                    findings.refuse(Check::AcceptRules, problem, "Add that rule first");
                }
            }
        }
        (target.map_or("remove", Mode::name), findings)
    };
    let targets = [Mode::Iptables, Mode::Ipvs, Mode::Nftables].map(Some);
    targets.into_iter().chain([None]).map(judge).collect()
}
