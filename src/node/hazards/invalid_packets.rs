//! iptables mode drops the packets that conntrack finds invalid. nftables mode lets them pass
//! untranslated, and the end that gets one resets the connection.

use anyhow::Result;

use crate::kernel::{modules, sysctl};
use crate::model::Node;
use crate::node::proxy::Settings;
use crate::ownership::catalog::INVALID_COUNTER;
use crate::rollout::check::{Check, Findings};

/// Earlier kernels also find a sound connection's packet invalid if it is late. On later ones the
/// counter has only stray packets, which seldom reset anything.
const FIXED_IN: (u32, u32) = (6, 1);
const REMEDY: &str = "Set conntrack.tcpBeLiberal: true in unproxy_proxy_config";

pub fn judge(node: &Node, wanted: &Settings) -> Result<Findings> {
    let counter = node.counters.iter().find(|it| it.name == INVALID_COUNTER);
    let dropped = counter.map_or(0, |it| it.packets);
    let is_liberal = sysctl::read("net.netfilter.nf_conntrack_tcp_be_liberal")?;
    let mut findings = Findings::default();
    if dropped > 0 && !wanted.is_liberal && is_liberal.is_none_or(|it| it == "0") {
        let problem = format!(
            "iptables mode has dropped {dropped} packets that conntrack found invalid. nftables \
             mode has no such rule, and they can reset connections"
        );
        match modules::is_at_least(FIXED_IN) {
            true => findings.warn(format!("{problem}. {REMEDY}")),
            false => findings.refuse(Check::InvalidPackets, problem, REMEDY),
        }
    }
    Ok(findings)
}
