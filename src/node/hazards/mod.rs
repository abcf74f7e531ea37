//! What a removal or a switch of mode would break on this node.

mod closed_ports;
mod conntrack_limit;
pub mod felix;
mod host_ports;
mod input;
mod invalid_packets;
mod local_addresses;
mod node_ports;
mod service_range;
mod services;

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;

use super::carry;
use super::options::{self, CIDRS, SavedChoice};
use super::proxy::{Proxy, Settings, Status};
use super::purge::Options;
use super::saved::SavedRules;
use crate::ansible::{Args, Kind, Opt, Report};
use crate::model::{Node, TCP, Values, release};
use crate::ownership::accepts::{self, Reliance};
use crate::ownership::firewall::Site;
use crate::ownership::plan::{Plan, Scope};
use crate::ownership::saved::Known;
use crate::ownership::{Mode, Policy, Ranges, survey};
use crate::proxy_config::ProxyConfig;
use crate::rollout::check::{Check, Findings};
use closed_ports::Successor;
use node_ports::NodePorts;
pub use services::Services;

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
pub const KUBELET_VERSION: Opt = Opt::new(
    "kubelet_version",
    Kind::Text,
    "",
    "As the Node reports it. Up to 1.26, kubelet makes KUBE-MARK-MASQ by itself.",
);
pub const FELIX_MOVES: Opt = Opt::new(
    "felix_moves",
    Kind::Bool,
    "false",
    "Calico's Felix will move to nftables together with kube-proxy.",
);

/// What the node cannot tell by itself.
pub struct Given<'a> {
    pub node_addresses: Vec<IpAddr>,
    pub pods: Ranges,
    pub service_ranges: Ranges,
    pub kubelet: Option<(u32, u32)>,
    /// To nftables, if kube-proxy does.
    pub felix_moves: bool,
    /// kube-proxy's, as a switch will leave it.
    pub wanted_config: Option<&'a ProxyConfig>,
}

impl Given<'_> {
    pub fn in_args(args: &Args) -> Self {
        let addresses = args.list(NODE_ADDRESSES.name).unwrap_or_default();
        Self {
            node_addresses: addresses.into_iter().flat_map(str::parse).collect(),
            pods: options::ranges(args, POD_CIDRS.name),
            service_ranges: options::ranges(args, options::SERVICE_CIDRS.name),
            kubelet: args.text(KUBELET_VERSION.name).and_then(release),
            felix_moves: args.flag(FELIX_MOVES.name),
            wanted_config: None,
        }
    }
}

/// For `remove`, and for a switch to each mode.
pub fn find(
    node: &Node,
    proxies: &[(Status, Proxy)],
    options: &Options,
    given: &Given,
) -> Result<BTreeMap<&'static str, Findings>> {
    let settings = proxies
        .first()
        .map(|(_, it)| it.settings())
        .unwrap_or_default();
    let primary = &given.node_addresses;
    let mut site = Site::of(node);
    site.pods = given.pods.clone();
    if site.pods.0.is_empty() {
        site.pods = settings.pods.clone();
    }
    if !primary.is_empty() {
        site.addresses = primary.clone();
        let devices = node.devices_holding(|it| primary.contains(&it));
        site.devices = Values::from_iter([site.devices, devices]);
    }

    let removal = Plan::new(node, &Policy::default(), Scope::Both);
    let (modes, _) = survey::modes_and_backends(node, &removal);
    let running = proxies.iter().find_map(|(status, _)| status.mode);
    let present = running.or(modes.first().copied().filter(|_| modes.len() == 1));
    let candidates = present.map_or(Vec::from_iter(modes), |it| vec![it]);
    let writes_iptables = candidates
        .iter()
        .any(|it| matches!(it, Mode::Iptables | Mode::Ipvs));
    let wanted = given.wanted_config.map(Settings::in_config);
    let wanted = wanted.as_ref().unwrap_or(&settings);

    let services = Services::of(node);
    let host_ports = host_ports::judge(node, writes_iptables, given.kubelet);
    let accepts_in_nftables = accept_rules(options, node, &site, &services, &removal);
    site.replacements_chain = accepts::replacements_chain(node);
    let accepts_after_removal = match site.replacements_chain {
        Some(_) => accept_rules(options, node, &site, &services, &removal),
        None => accepts_in_nftables.clone(),
    };
    let node_ports = NodePorts::observe(node, &site, &services, (&candidates, &settings), primary)?;
    let announcements = local_addresses::announcements(node, &services)?;
    let routes = local_addresses::routes(node, &services)?;
    let closed_ports =
        |successor, serves: &dyn Fn(IpAddr) -> bool| match candidates.contains(&Mode::Ipvs) {
            true => closed_ports::judge(node, &site, &services, successor, serves),
            false => Findings::default(),
        };
    let opened_by = |mode| {
        let serves = |address| node_ports::serves(mode, wanted, primary, address, TCP);
        closed_ports(Successor::Netfilter, &serves)
    };

    let of_removal = [
        match Successor::of_a_removal(node)? {
            Some(successor) => closed_ports(successor, &|_| true),
            None => Findings::default(),
        },
        host_ports.clone(),
        accepts_after_removal,
        announcements.clone(),
        node_ports.after_a_removal(),
        conntrack_limit::judge(&settings)?,
    ];
    let mut found = BTreeMap::from([("remove", Findings::from_iter(of_removal))]);
    for target in [Mode::Iptables, Mode::Ipvs, Mode::Nftables] {
        let mut parts = match target {
            _ if present == Some(target) => Vec::new(),
            Mode::Ipvs => vec![input::judge(node, &site, &services)],
            Mode::Iptables | Mode::Userspace => {
                vec![routes.clone(), announcements.clone(), opened_by(target)]
            }
            Mode::Nftables => vec![
                host_ports.clone(),
                accepts_in_nftables.clone(),
                routes.clone(),
                announcements.clone(),
                opened_by(target),
                service_range::judge(node, &services, &given.service_ranges)?,
                invalid_packets::judge(node, wanted)?,
                Findings::from_iter(given.felix_moves.then(|| felix::judge(node, &site))),
            ],
        };
        parts.push(node_ports.after_a_switch(target, wanted));
        found.insert(target.name(), Findings::from_iter(parts));
    }
    if let Some(warning) = carry::foresee_loss(&removal.services)? {
        let leaving_ipvs = found.iter_mut().filter(|it| *it.0 != Mode::Ipvs.name());
        leaving_ipvs.for_each(|(_, findings)| findings.warn(&warning));
    }
    Ok(found)
}

fn accept_rules(
    options: &Options,
    node: &Node,
    site: &Site,
    services: &Services,
    plan: &Plan,
) -> Findings {
    let mut found: Vec<Reliance> = Vec::new();
    for (table, doomed) in node.tables.iter().zip(&plan.tables) {
        let goes = |chain: &str| doomed.disconnects(table, chain);
        found.extend(accepts::find(node, site, table, &goes));
    }
    if options.saved_rules == SavedChoice::Purge {
        let known = Known {
            node,
            policy: &Policy::default(),
            plan,
            site,
            remembered: Default::default(),
        };
        found.extend(SavedRules::find(&known, |_| true, &mut Report::default()).reliances());
    }
    found.retain(|it| services.may_use(it.family));
    let mut findings = Findings::default();
    for it in found {
        match it.is_certain {
            true => findings.refuse(Check::AcceptRules, it.problem, it.remedy),
            false => findings.warn(it.to_string()),
        }
    }
    findings
}
