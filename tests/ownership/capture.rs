//! Reads a captured node into the model, as far as ownership looks at it.

use std::net::{IpAddr, SocketAddr};

use unproxy::model::*;
use unproxy::ownership::plan::{Plan, Scope};
use unproxy::ownership::{Mode, Policy, Ranges};

pub const IPVS_LINK: Link = dummy(7);
const UPLINK: u32 = 2;

pub const fn dummy(index: u32) -> Link {
    Link {
        index,
        is_dummy: true,
    }
}

/// `None` where the capture has no such part.
pub fn file(capture: &str, name: &str) -> Option<String> {
    let root = env!("CARGO_MANIFEST_DIR");
    std::fs::read_to_string(format!("{root}/tests/fixtures/nodes/{capture}/{name}")).ok()
}

pub fn node(capture: &str) -> Node {
    let lines = |name: &str| {
        let text = file(capture, name).unwrap_or_default();
        text.lines().map(String::from).collect::<Vec<_>>()
    };
    let mut node = Node::default();
    for line in lines("ipsets") {
        add_set_line(&mut node, &line);
    }
    for name in lines("nfacct") {
        node.counters.push(Counter {
            name,
            references: 0,
            packets: 0,
        });
    }
    for backend in Backend::BOTH {
        for (family, suffix) in [(Family::Ip, "v4"), (Family::Ip6, "v6")] {
            if let Some(text) = file(capture, &format!("iptables.{}.{suffix}", backend.name())) {
                restore(&mut node, backend, family, &text);
            }
        }
    }
    for line in lines("ipvs") {
        if let ["-A", protocol, socket, ..] = line.split(' ').collect::<Vec<_>>()[..] {
            node.services.push(service(protocol, socket));
        }
    }
    for address in ["192.0.2.11", "10.0.2.15", "2001:db8::11"] {
        bind(&mut node, UPLINK, address);
    }
    for address in lines("kube-ipvs0") {
        node.ipvs_link = Some(IPVS_LINK);
        bind(&mut node, IPVS_LINK.index, &address);
    }
    node
}

pub fn bind(node: &mut Node, link: u32, address: &str) {
    let net = Ranges::parse_one(address).unwrap();
    node.addresses.push(Address { link, net });
}

pub fn service(protocol: &str, socket: &str) -> VirtualService {
    let socket: SocketAddr = socket.parse().unwrap();
    VirtualService::Portal(portal(socket.ip(), protocol, socket.port()))
}

fn portal(address: IpAddr, protocol: &str, port: u16) -> Portal {
    let protocol = match protocol {
        "tcp" | "-t" => TCP,
        "udp" | "-u" => UDP,
        "sctp" | "--sctp-service" => SCTP,
        other => panic!("{other} is no protocol"),
    };
    Portal {
        address,
        protocol,
        port,
    }
}

/// A line of `ipset save`.
fn add_set_line(node: &mut Node, line: &str) {
    match line.split([' ', ',']).collect::<Vec<_>>()[..] {
        ["create", name, ..] => node.sets.push(IpSet {
            name: name.into(),
            family: [("family inet ", Family::Ip), ("family inet6 ", Family::Ip6)]
                .into_iter()
                .find_map(|(words, family)| line.contains(words).then_some(family)),
            ..IpSet::default()
        }),
        ["add", name, ref entry @ ..] => {
            let member = match entry {
                [port] => port.parse().ok().map(Member::Port),
                [address, rest, ..] => rest.split_once(':').map(|(protocol, port)| {
                    let (address, port) = (address.parse().unwrap(), port.parse().unwrap());
                    Member::Portal(portal(address, protocol, port))
                }),
                [] => None,
            };
            set(node, name).members.extend(member);
        }
        _ => panic!("ipset does not save {line}"),
    }
}

fn set<'a>(node: &'a mut Node, name: &str) -> &'a mut IpSet {
    node.sets.iter_mut().find(|it| it.name == name).unwrap()
}

/// As `iptables-restore --noflush`, into the IPv4 tables of the capture's backend.
pub fn add_rules(node: &mut Node, text: &str) {
    restore(node, node.tables[0].backend, Family::Ip, text);
}

fn restore(node: &mut Node, backend: Backend, family: Family, text: &str) {
    let mut table = 0;
    for line in text.lines().map(str::trim) {
        let words: Vec<_> = line.split_whitespace().collect();
        if let Some(name) = line.strip_prefix('*') {
            let is_it = |it: &Table| (it.backend, it.family, &*it.name) == (backend, family, name);
            table = node.tables.iter().position(is_it).unwrap_or_else(|| {
                node.tables.push(Table::new(backend, family, name));
                node.tables.len() - 1
            });
        } else if line.starts_with(':') {
            node.tables[table].chains.push(Chain {
                name: words[0][1..].into(),
                is_base: words[1] != "-",
                rules: Some(Vec::new()),
                ..Chain::default()
            });
        } else if let ["-A", chain, ..] = words[..] {
            let rule = rule(line, &words);
            for name in &rule.sets {
                set(node, name).references += 1;
            }
            for counter in &mut node.counters {
                counter.references += usize::from(rule.counters.contains(&counter.name));
            }
            let chain = node.tables[table].position(chain).unwrap();
            let rules = &mut node.tables[table].chains[chain].rules;
            rules.get_or_insert_default().push(rule);
        }
    }
}

fn rule(line: &str, words: &[&str]) -> Rule {
    let after = |option: &'static str| {
        let pairs = words.windows(2).filter(move |pair| pair[0] == option);
        pairs.map(|pair| pair[1].to_owned())
    };
    let jump = after("-j").chain(after("-g")).next();
    Rule {
        target: jump.map_or(Target::Other, Target::Chain),
        sets: after("--match-set").collect(),
        counters: after("--nfacct-name").collect(),
        comment: line.split('"').nth(1).unwrap_or_default().into(),
        matches_conntrack: words.contains(&"--ctstate"),
        ..Rule::default()
    }
}

pub fn purge(node: &Node, policy: &Policy) -> Plan {
    Plan::new(node, policy, Scope::Both)
}

pub fn keeping(mode: Mode) -> Policy {
    Policy {
        keep: Some(mode),
        ..Policy::default()
    }
}

pub fn ranges(text: &str) -> Ranges {
    Ranges(vec![Ranges::parse_one(text).unwrap()])
}

/// What the plan leaves of one family's tables, sorted: each chain that is not built in as
/// `TABLE CHAIN`, and each rule of a built-in one as `TABLE CHAIN -j TARGET`.
pub fn left(node: &Node, plan: &Plan, family: Family) -> Vec<String> {
    let mut lines = Vec::new();
    for (table, going) in node.tables.iter().zip(&plan.tables) {
        for (position, chain) in table.chains.iter().enumerate() {
            if table.family != family || going.chains().any(|it| it == position) {
                continue;
            }
            let place = format!("{} {}", table.name, chain.name);
            for (index, rule) in chain.rules().iter().enumerate() {
                if chain.is_base && !going.removes_rule(position, index) {
                    lines.push(format!("{place} -j {}", rule.jump().unwrap()));
                }
            }
            lines.extend((!chain.is_base).then_some(place));
        }
    }
    lines.sort();
    lines
}

/// Why the plan keeps the object whose name ends so.
pub fn reason<'a>(plan: &'a Plan, object: &str) -> &'a str {
    let mut kept = plan.notes.kept.iter();
    match kept.find(|(name, _)| name.ends_with(object)) {
        Some((_, reason)) => reason,
        None => panic!("{object} is not among {:?}", plan.notes.kept),
    }
}
