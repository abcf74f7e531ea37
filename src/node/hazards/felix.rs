//! On nftables, Felix's accept no longer overrules what iptables' FORWARD chain would drop.

use crate::model::{Field, Node, Rule, Table, Target, Values};
use crate::network_plugins::is_policy_chain;
use crate::ownership::catalog;
use crate::ownership::firewall::{Site, Traffic, Walk, is_routable};
use crate::rollout::check::{Check, Findings};

/// Felix begins the comment of each of its rules with this.
const COMMENT: &str = "cali:";
const POD_DEVICE: &[u8] = b"cali0123456789a";

pub fn judge(node: &Node, site: &Site) -> Findings {
    let mut findings = Findings::default();
    let has_family = |table: &&Table| {
        let mut own = node.addresses.iter().map(|it| it.net.addr());
        own.any(|it| is_routable(it) && crate::model::Family::of(it) == table.family)
    };
    let filters = node.tables.iter().filter(|it| it.name == "filter");
    for cause in filters.filter(has_family).filter_map(|it| cause(it, site)) {
        findings.refuse(
            Check::AcceptRules,
            format!("{cause}, and only Calico's rules accept the pods' traffic there. They go when Felix moves to nftables"),
            "Put `-A FORWARD -i cali+ -j ACCEPT` and `-A FORWARD -o cali+ -j ACCEPT` after Calico's \
             jump and ahead of what drops, now and at boot. Network policies still apply",
        );
    }
    findings
}

/// What would drop the pods' first packets without Felix's rules and kube-proxy's.
fn cause(table: &Table, site: &Site) -> Option<String> {
    let base = table.chain("FORWARD")?;
    let is_accept =
        |rule: &Rule| rule.target == Target::Accept && rule.comment.starts_with(COMMENT);
    let jumps = |rule: &Rule| rule.jump().is_some_and(is_policy_chain);
    base.rules().iter().position(jumps)?;
    // What is dropped ahead of Felix's accept is dropped today too. The policy never is.
    let accept = base
        .rules()
        .iter()
        .position(is_accept)
        .unwrap_or(base.rules().len() - 1);
    let pods = site.pods_in(table.family);
    let ways = [
        (Field::InDevice, Field::Source),
        (Field::OutDevice, Field::Destination),
    ];
    let traffic = ways.map(|(device, address)| {
        let all = Traffic::forwarded(table.family);
        all.with(device, Values::of_device(POD_DEVICE))
            .narrowed(address, &pods)
    });
    let goes = |chain: &str| is_policy_chain(chain) || chain == catalog::FORWARD;
    let walk = Walk::run(table, base, site, &goes, traffic.into())?;
    let dropped = Vec::from_iter(walk.dropped.iter().filter(|it| it.path.position > accept));
    (!dropped.is_empty()).then(|| walk.cause(&dropped))
}
