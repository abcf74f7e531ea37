//! Every name that kube-proxy and its neighbours use, as data.
//!
//! `releases` is for people: a node does not say which release wrote it, so all names always count.
//! The bounds come from the binaries of 1.17 to 1.34, and a `~` marks one that falls outside or
//! between those checked. The counters that 1.37 adds are inside nftables mode's own table.

use super::Mode::{self, Iptables, Ipvs, Userspace};

pub const PREFIX: &str = "KUBE-";
pub const MARK_MASQ: &str = "KUBE-MARK-MASQ";
pub const MARK_DROP: &str = "KUBE-MARK-DROP";
pub const POSTROUTING: &str = "KUBE-POSTROUTING";
/// Of dockershim and CRI-O.
pub const HOST_PORTS: &str = "KUBE-HOSTPORTS";
pub const PORTMAP_REMEDY: &str =
    "Take externalSetMarkChain out of portmap's config, and out of what installs it";
pub const FORWARD: &str = "KUBE-FORWARD";
pub const FIREWALL: &str = "KUBE-FIREWALL";
pub const ROUTE_LOCALNET: &str = "net.ipv4.conf.all.route_localnet";
pub const IPVS_LINK: &str = "kube-ipvs0";
pub const ROUTER_LINK: &str = crate::network_plugins::KUBE_ROUTER.device;

pub struct ChainName {
    pub table: &'static str,
    /// For a per-Service chain, the prefix before its hash.
    pub name: &'static str,
    /// The modes that use it. None for kubelet's own.
    pub modes: &'static [Mode],
    pub releases: &'static str,
    /// kube-proxy, or kubelet, hooks it into a built-in chain.
    pub is_entry: bool,
    /// Its rules match Services by address and port.
    pub lists_frontends: bool,
    pub per_service: bool,
}

const fn chain(
    table: &'static str,
    name: &'static str,
    modes: &'static [Mode],
    releases: &'static str,
) -> ChainName {
    ChainName {
        table,
        name,
        modes,
        releases,
        is_entry: false,
        lists_frontends: false,
        per_service: false,
    }
}

const fn per_service(prefix: &'static str, releases: &'static str) -> ChainName {
    ChainName {
        per_service: true,
        ..chain("nat", prefix, &[Iptables], releases)
    }
}

impl ChainName {
    const fn entry(self) -> Self {
        Self {
            is_entry: true,
            ..self
        }
    }

    const fn frontends(self) -> Self {
        Self {
            lists_frontends: true,
            ..self
        }
    }
}

/// Callers first: deleting in this order never meets a chain that is still in use.
pub const PER_SERVICE_CHAINS: &[ChainName] = &[
    per_service("KUBE-FW-", "all"),
    per_service("KUBE-XLB-", "to ~1.23"),
    per_service("KUBE-EXT-", "from 1.24"),
    per_service("KUBE-SVC-", "all"),
    per_service("KUBE-SVL-", "from 1.24"),
    per_service("KUBE-SEP-", "all"),
];

#[rustfmt::skip]
pub const CHAINS: &[ChainName] = &[
    chain("nat",    "KUBE-SERVICES",               &[Iptables, Ipvs], "all").entry().frontends(),
    chain("nat",    POSTROUTING,                   &[Iptables, Ipvs], "all").entry(),
    chain("nat",    MARK_MASQ,                     &[Iptables, Ipvs], "all"),
    chain("nat",    MARK_DROP,                     &[Iptables, Ipvs], "to 1.24"),
    chain("filter", FORWARD,                       &[Iptables, Ipvs], "all").entry(),
    chain("filter", "KUBE-PROXY-FIREWALL",         &[Iptables, Ipvs], "from 1.25").entry(),

    chain("nat",    "KUBE-NODEPORTS",              &[Iptables],  "all").frontends(),
    chain("filter", "KUBE-SERVICES",               &[Iptables],  "all").entry().frontends(),
    chain("filter", "KUBE-EXTERNAL-SERVICES",      &[Iptables],  "all").entry().frontends(),
    chain("filter", "KUBE-NODEPORTS",              &[Iptables],  "from 1.21").entry(),
    chain("filter", "KUBE-PROXY-CANARY",           &[Iptables],  "from ~1.17"),
    chain("nat",    "KUBE-PROXY-CANARY",           &[Iptables],  "from ~1.17"),
    chain("mangle", "KUBE-PROXY-CANARY",           &[Iptables],  "from ~1.17"),

    chain("nat",    "KUBE-NODE-PORT",              &[Ipvs],      "all"),
    chain("nat",    "KUBE-LOAD-BALANCER",          &[Ipvs],      "all"),
    chain("nat",    FIREWALL,                      &[Ipvs],      "~1.11 to ~1.24"),
    chain("nat",    "KUBE-FIRE-WALL",              &[Ipvs],      "~1.10"),
    chain("nat",    "KUBE-SVC-IPSETS",             &[Ipvs],      "~1.10"),
    chain("filter", "KUBE-NODE-PORT",              &[Ipvs],      "from 1.21").entry(),
    chain("filter", "KUBE-SOURCE-RANGES-FIREWALL", &[Ipvs],      "from 1.25"),
    chain("filter", "KUBE-IPVS-FILTER",            &[Ipvs],      "from ~1.26").entry(),
    chain("filter", "KUBE-IPVS-OUT-FILTER",        &[Ipvs],      "from ~1.29").entry(),

    chain("nat",    "KUBE-PORTALS-CONTAINER",      &[Userspace], "to ~1.25").entry().frontends(),
    chain("nat",    "KUBE-PORTALS-HOST",           &[Userspace], "to ~1.25").entry().frontends(),
    chain("nat",    "KUBE-NODEPORT-CONTAINER",     &[Userspace], "to ~1.25").entry().frontends(),
    chain("nat",    "KUBE-NODEPORT-HOST",          &[Userspace], "to ~1.25").entry().frontends(),
    chain("filter", "KUBE-NODEPORT-NON-LOCAL",     &[Userspace], "to ~1.25").entry(),
];

#[rustfmt::skip]
pub const KUBELET_CHAINS: &[ChainName] = &[
    chain("filter", FIREWALL,              &[], "all").entry(),
    chain("filter", "KUBE-KUBELET-CANARY", &[], "from ~1.17"),
    chain("nat",    "KUBE-KUBELET-CANARY", &[], "from ~1.17"),
    chain("mangle", "KUBE-KUBELET-CANARY", &[], "from ~1.17"),
    chain("mangle", "KUBE-IPTABLES-HINT",  &[], "from 1.24"),
];

/// The filter chains that only refuse traffic to the addresses on IPVS mode's device.
pub const IPVS_GUARDS: [&str; 3] = [
    "KUBE-PROXY-FIREWALL",
    "KUBE-IPVS-FILTER",
    "KUBE-IPVS-OUT-FILTER",
];

/// How the chains and sets of kube-router, CRI-O and dockershim begin. They are never reported.
const NEIGHBOURS: &[&str] = &[
    "KUBE-ROUTER-",
    "KUBE-NWPLCY-",
    "KUBE-POD-FW-",
    "KUBE-SRC-",
    "KUBE-DST-",
    HOST_PORTS,
    "KUBE-HP-",
];

/// A hook that only one mode writes, into a chain that two modes share.
pub struct HookOfMode {
    pub mode: Mode,
    pub from: &'static [&'static str],
    pub target: &'static str,
    pub matches_conntrack: bool,
    pub comment: &'static str,
}

pub const HOOKS_OF_MODES: &[HookOfMode] = &[
    HookOfMode {
        mode: Iptables,
        from: &["INPUT", "FORWARD", "OUTPUT"],
        target: "KUBE-PROXY-FIREWALL",
        matches_conntrack: true,
        comment: "kubernetes load balancer firewall",
    },
    HookOfMode {
        mode: Ipvs,
        from: &["INPUT", "FORWARD"],
        target: "KUBE-PROXY-FIREWALL",
        matches_conntrack: false,
        comment: "kube-proxy firewall rules",
    },
];

/// What the members of a set say.
#[derive(Clone, Copy, PartialEq)]
pub enum Holds {
    Portals,
    NodePorts(u8),
    HealthPorts,
    /// The endpoints that the hairpin rule matches.
    Hairpins,
    Other,
}

pub struct SetName {
    /// After `KUBE-`, or for IPv6 `KUBE-6-`.
    pub suffix: &'static str,
    pub holds: Holds,
    pub releases: &'static str,
}

const fn set(suffix: &'static str, holds: Holds, releases: &'static str) -> SetName {
    SetName {
        suffix,
        holds,
        releases,
    }
}

/// All are IPVS mode's.
#[rustfmt::skip]
pub const SETS: &[SetName] = {
    use crate::model::{SCTP, TCP, UDP};
    use Holds::*;
    &[
        set("CLUSTER-IP",                Portals,         "all"),
        set("EXTERNAL-IP",               Portals,         "all"),
        set("EXTERNAL-IP-LOCAL",         Portals,         "from 1.18"),
        set("LOAD-BALANCER",             Portals,         "all"),
        set("LOAD-BALANCER-FW",          Portals,         "from ~1.11"),
        set("LOAD-BALANCER-LOCAL",       Portals,         "from ~1.11"),
        set("LOAD-BALANCER-MASQ",        Portals,         "~1.10"),
        set("LB-INGRESS-LOCAL",          Portals,         "~1.10"),
        set("LOAD-BALANCER-SOURCE-IP",   Other,           "all"),
        set("LOAD-BALANCER-SOURCE-CIDR", Other,           "all"),
        set("NODE-PORT-TCP",             NodePorts(TCP),  "all"),
        set("NODE-PORT-UDP",             NodePorts(UDP),  "all"),
        set("NODE-PORT-SCTP",            NodePorts(SCTP), "~1.12 to ~1.14"),
        set("NODE-PORT-SCTP-HASH",       Portals,         "from ~1.15"),
        set("NODE-PORT-LOCAL-TCP",       NodePorts(TCP),  "from ~1.11"),
        set("NODE-PORT-LOCAL-UDP",       NodePorts(UDP),  "from ~1.11"),
        set("NODE-PORT-LOCAL-SCTP",      NodePorts(SCTP), "~1.12 to ~1.14"),
        set("NODE-PORT-LOCAL-SCTP-HASH", Portals,         "from ~1.15"),
        set("HEALTH-CHECK-NODE-PORT",    HealthPorts,     "from 1.21"),
        set("LOOP-BACK",                 Hairpins,        "all"),
        set("IPVS-IPS",                  Other,           "from ~1.26"),
    ]
};

/// iptables mode's nfacct counters, from 1.31.
pub const COUNTERS: &[&str] = &[INVALID_COUNTER, LOCALHOST_COUNTER];
pub const INVALID_COUNTER: &str = "ct_state_invalid_dropped_pkts";
pub const LOCALHOST_COUNTER: &str = "localhost_nps_accepted_pkts";

/// nftables mode's table, in the families `ip` and `ip6`, from 1.29.
pub const NATIVE_TABLE: &str = "kube-proxy";
pub const NATIVE_CLUSTER_IPS: &str = "cluster-ips";
/// Its maps that are keyed by address, protocol and port, or by protocol and node port.
pub const NATIVE_FRONTEND_MAPS: &[&str] = &[
    "service-ips",
    "no-endpoint-services",
    "service-nodeports",
    "no-endpoint-nodeports",
];

/// Keyed like the first of those, for the addresses with `loadBalancerSourceRanges`. 1.29 has the second.
pub const NATIVE_SOURCE_RANGE_SETS: [&str; 2] = ["firewall-ips", "firewall"];

/// The nftables tables that this collection writes. None of them means anything after a boot.
pub const OWN_TABLES: [&str; 6] = [
    "unproxy-connections",
    "unproxy-gate",
    "unproxy-pause",
    "unproxy-detached",
    "unproxy-traffic",
    "unproxy-hold",
];

/// What kube-proxy sets. The earlier values are saved nowhere, and others set the same ones.
pub const SYSCTLS: &[&str] = &[
    ROUTE_LOCALNET,
    "net.ipv4.ip_forward",
    "net.ipv4.conf.all.arp_ignore",
    "net.ipv4.conf.all.arp_announce",
    "net.ipv4.vs.conntrack",
    "net.ipv4.vs.conn_reuse_mode",
    "net.ipv4.vs.expire_nodest_conn",
    "net.ipv4.vs.expire_quiescent_template",
    "net.netfilter.nf_conntrack_max",
    "net.netfilter.nf_conntrack_tcp_be_liberal",
    "net.netfilter.nf_conntrack_tcp_timeout_established",
    "net.netfilter.nf_conntrack_tcp_timeout_close_wait",
    "net.netfilter.nf_conntrack_udp_timeout",
    "net.netfilter.nf_conntrack_udp_timeout_stream",
];

pub fn proxy_chain(table: &str, name: &str) -> Option<&'static ChainName> {
    match per_service_rank(name) {
        Some(rank) => Some(&PER_SERVICE_CHAINS[rank]).filter(|known| known.table == table),
        None => exact(CHAINS, table, name),
    }
}

pub fn kubelet_chain(table: &str, name: &str) -> Option<&'static ChainName> {
    exact(KUBELET_CHAINS, table, name)
}

/// The position in `PER_SERVICE_CHAINS` of a name that is a prefix and a 16-letter base32 hash.
pub fn per_service_rank(name: &str) -> Option<usize> {
    let (prefix, hash) = name.as_bytes().split_last_chunk::<16>()?;
    // From the end, since most of a node's chains are endpoints'.
    let rank = PER_SERVICE_CHAINS
        .iter()
        .rposition(|known| known.name.as_bytes() == prefix)?;
    is_base32(u128::from_ne_bytes(*hash)).then_some(rank)
}

/// Tests all 16 letters at once, since it runs several times for each chain of a node.
fn is_base32(letters: u128) -> bool {
    const EACH: u128 = u128::MAX / 255;
    const TOP_BITS: u128 = EACH * 0x80;
    // Adding this much sets the top bit of each ASCII letter from `first` on.
    let from = |first: u8| letters + EACH * u128::from(0x80 - first);
    letters & TOP_BITS == 0
        && (from(b'A') & !from(b'Z' + 1) | from(b'2') & !from(b'7' + 1)) & TOP_BITS == TOP_BITS
}

fn exact(names: &'static [ChainName], table: &str, name: &str) -> Option<&'static ChainName> {
    let candidates = if name.starts_with(PREFIX) { names } else { &[] };
    candidates
        .iter()
        .find(|known| known.name == name && known.table == table)
}

pub fn proxy_set(name: &str) -> Option<&'static SetName> {
    const LONGEST_SET_NAME: usize = 31;
    let suffix = name.strip_prefix("KUBE-6-").or(name.strip_prefix(PREFIX))?;
    let may_be_cut = name.len() == LONGEST_SET_NAME;
    SETS.iter()
        .find(|known| known.suffix == suffix || may_be_cut && known.suffix.starts_with(suffix))
}

/// By the comment of its rule in nat `KUBE-SERVICES`.
pub fn is_for_external_address(comment: &str) -> bool {
    comment.ends_with(" external IP") || comment.ends_with(" loadbalancer IP")
}

/// iptables mode's chain, or IPVS mode's set, for `loadBalancerSourceRanges`.
pub fn checks_source_ranges(name: &str) -> bool {
    name.starts_with("KUBE-FW-") || name.ends_with("-LOAD-BALANCER-FW")
}

pub fn is_ipv6_set(name: &str) -> bool {
    name.starts_with("KUBE-6-")
}

/// The sets in which kube-router lists the addresses and ports that it serves.
pub fn is_router_set(name: &str) -> bool {
    let name = name.strip_prefix("inet6:").unwrap_or(name);
    ["kube-router-svip-prt", "kube-router-ipvs-services"].contains(&name)
}

/// For a name that is not in the catalog: could it be a later kube-proxy's?
pub fn looks_like_ours(name: &str) -> bool {
    name.starts_with(PREFIX) && !NEIGHBOURS.iter().any(|start| name.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_is_known_by_table_and_whole_name() {
        for (table, name, known) in [
            ("nat", "KUBE-SVC-NPX46M4PTMTKRN6Y", true),
            ("filter", "KUBE-SVC-NPX46M4PTMTKRN6Y", false),
            ("nat", "KUBE-SVC-NPX46M4PTMTKRN6", false),
            ("nat", "KUBE-SVC-NPX46M4PTMTKRN6YA", false),
            ("nat", "KUBE-SVC-NPX46M4PTMTKRN61", false),
            ("nat", "KUBE-SVC-npx46m4ptmtkrn6y", false),
            ("nat", "KUBE-HP-4ZQ7T2LMXW6KRB3D", false),
            ("nat", "KUBE-SVC-IPSETS", true),
            ("nat", "KUBE-FIREWALL", true),
            ("filter", "KUBE-FIREWALL", false),
            ("raw", "KUBE-SERVICES", false),
            ("nat", "KUBE-SERVICES-OLD", false),
        ] {
            assert_eq!(proxy_chain(table, name).is_some(), known, "{table} {name}");
        }
    }

    #[test]
    fn a_hash_has_only_base32_letters() {
        for (place, letter) in (0..16).flat_map(|place| (0..=255).map(move |it| (place, it))) {
            let mut hash = *b"AZ27AZ27AZ27AZ27";
            hash[place] = letter;
            let is_one = matches!(letter, b'A'..=b'Z' | b'2'..=b'7');
            assert_eq!(is_base32(u128::from_ne_bytes(hash)), is_one, "{hash:?}");
        }
    }

    #[test]
    fn a_set_name_is_cut_only_at_the_kernels_limit() {
        assert!(proxy_set("KUBE-6-LOAD-BALANCER-SOURCE-CID").is_some());
        assert!(proxy_set("KUBE-6-NODE-PORT-LOCAL-SCTP-HAS").is_some());
        assert!(proxy_set("KUBE-LOAD-BALANCER-SOURCE-CID").is_none());
        assert!(proxy_set("KUBE-CLUSTER").is_none());
    }
}
