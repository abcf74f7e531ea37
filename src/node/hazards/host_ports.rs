//! Host ports that borrow `KUBE-MARK-MASQ`. A purge keeps the chain, but only kube-proxy's
//! iptables and IPVS modes make it again after a boot.

use crate::ansible::sample;
use crate::model::releases::KUBELET_LEAVES_MASQUERADING;
use crate::model::{Chain, Node, Table};
use crate::ownership::catalog::{self, HOST_PORTS, MARK_DROP, MARK_MASQ};
use crate::ownership::chains;
use crate::rollout::check::{Check, Findings};

/// CRI-O masquerades by itself in the releases that make this chain.
const OWN_MASQUERADING: &str = "CRIO-HOSTPORTS-MASQ";
/// portmap's, for the pods that run. They follow its config once the pods are made again.
const PORTMAP_CHAINS: &str = "CNI-";

pub fn judge(node: &Node, proxy_makes_it: bool, kubelet: Option<(u32, u32)>) -> Findings {
    let nat = || node.tables.iter().filter(|table| table.name == "nat");
    let has_rules = |chain: &Chain| !chain.rules().is_empty();
    // An old kubelet's chains outlast its upgrade, until the next boot.
    let kubelet_makes_it = kubelet.is_none_or(|it| it < (1, KUBELET_LEAVES_MASQUERADING))
        && nat().any(|table| table.chain(MARK_DROP).is_some_and(has_rules));
    let mut findings = Findings::default();
    let mut add = |user: String, remedy: &str| {
        let problem = format!(
            "{user}. Without kube-proxy's iptables rules nothing makes that chain after the next \
             boot, and pods with a hostPort then do not start"
        );
        if kubelet_makes_it {
            findings.warn(format!(
                "{user}, which kubelet makes only up to 1.26. {remedy}"
            ));
        } else if proxy_makes_it {
            findings.refuse(Check::HostPorts, problem, remedy);
        } else {
            findings.warn(format!("{problem}. {remedy}"));
        }
    };
    if !node.mark_users.is_empty() {
        let configs = sample(&node.mark_users, 4, ", ");
        add(
            format!("the CNI config {configs} names {MARK_MASQ}"),
            catalog::PORTMAP_REMEDY,
        );
    }
    let mut others = Vec::new();
    for table in nat() {
        let (runtimes, rest): (Vec<_>, Vec<_>) =
            borrowers(table).partition(|name| name.starts_with("KUBE-HP-") || *name == HOST_PORTS);
        let is_idle_borrower =
            table.chain(HOST_PORTS).is_some() && table.chain(OWN_MASQUERADING).is_none();
        if !runtimes.is_empty() || is_idle_borrower {
            add(
                format!(
                    "the container runtime's host ports, in {table} {HOST_PORTS}, use {MARK_MASQ}"
                ),
                "Upgrade the runtime, or let the CNI plugin portmap serve host ports. If no runtime \
                 uses that chain any more, delete it",
            );
        }
        let rest = rest
            .into_iter()
            .filter(|name| !name.starts_with(PORTMAP_CHAINS));
        others.extend(rest.map(|name| format!("{table} {name}")));
    }
    if !others.is_empty() && !kubelet_makes_it {
        let problem = format!(
            "another owner's rules in {} jump to {MARK_MASQ}, which nothing makes after the next boot",
            sample(others, 4, ", ")
        );
        let remedy = "Give them a masquerade rule of their own";
        match proxy_makes_it {
            true => findings.refuse(Check::HostPorts, problem, remedy),
            false => findings.warn(format!("{problem}. {remedy}")),
        }
    }
    if proxy_makes_it {
        chains::unread_configs(node).for_each(|it| findings.warn(it));
    }
    findings
}

/// Other owners' chains that jump to it.
fn borrowers(table: &Table) -> impl Iterator<Item = &str> {
    let borrows = |chain: &&Chain| {
        let mut reached = chain.rules().iter().flat_map(|rule| rule.reached_chains());
        reached.any(|it| it == MARK_MASQ)
            && catalog::proxy_chain(&table.name, &chain.name).is_none()
    };
    table
        .chains
        .iter()
        .filter(borrows)
        .map(|chain| chain.name.as_str())
}
