//! The nftables tables of a carry, as data.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use crate::kernel::conntrack::{Ends, Entry};
use crate::kernel::own_table::Field::{self, *};
use crate::kernel::own_table::Test::*;
use crate::kernel::own_table::{Action, Chain, Hook, Key, Packet, Set, Table, Test, state};
use crate::model::{Family, Portal, TCP, UDP};
use crate::ownership::catalog::OWN_TABLES;

pub const LASTING: &str = OWN_TABLES[0];
pub const GATE: &str = OWN_TABLES[1];
pub const PAUSE: &str = OWN_TABLES[2];
pub const DETACHING: &str = OWN_TABLES[3];

/// A UDP socket that is connected to a Service, and where its datagrams are to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeldSocket {
    pub ends: Ends,
    pub endpoint: SocketAddr,
    pub is_masqueraded: bool,
}

const TO_SERVICE: Set = set("services", &[DestinationAddress, DestinationPort]);
const OPENED_TO_SERVICE: Set = set(TO_SERVICE.name, &[OriginalAddress, OriginalPort]);
const TO_PORTAL: Set = set("portals", &[DestinationAddress, Protocol, DestinationPort]);
const FROM_SERVER: Set = set("servers", &[SourceAddress, SourcePort]);
const TO_ADDRESS: Set = set("addresses", &[DestinationAddress]);
const FROM_ADDRESS: Set = set("sources", &[SourceAddress]);

/// A later purge reads these two back, so their names carry the version of their layout.
pub const UDP_SOCKETS: Set = set(
    "udp-sockets-v1",
    &[
        SourceAddress,
        SourcePort,
        DestinationAddress,
        DestinationPort,
    ],
);
pub const UDP_MASQUERADED: Set = set("udp-masqueraded-v1", FROM_SERVER.fields);

const AFTER_CONNTRACK: i32 = -199;
const BETWEEN_NAT_AND_IPVS: i32 = -99;
const AFTER_IPVS_AND_OTHERS_NAT: i32 = 200;

const fn set(name: &'static str, fields: &'static [Field]) -> Set {
    Set { name, fields }
}

/// The pause of this connection needs all that a carry does, under a name that is never in use.
pub fn trial(connection: Entry) -> Vec<Table> {
    let renamed = |table| Table {
        name: "unproxy-trial".into(),
        ..table
    };
    pause(&[connection]).into_iter().map(renamed).collect()
}

/// Drops the SYNs that nothing has translated, so that IPVS gains no connection after the listing.
pub fn gate(services: &BTreeSet<Portal>) -> Vec<Table> {
    let tcp = services.iter().filter(|it| it.protocol == TCP);
    let services: BTreeSet<_> = tcp.map(|it| SocketAddr::new(it.address, it.port)).collect();
    let rules = [vec![Tcp, Opens, In(TO_SERVICE)]];
    let table = |family| Table {
        family,
        name: GATE.into(),
        sets: vec![(TO_SERVICE, keys(&services))],
        chains: [Hook::Input, Hook::Output]
            .map(|hook| dropping(hook, BETWEEN_NAT_AND_IPVS, &rules))
            .into(),
    };
    families(&services).into_iter().map(table).collect()
}

/// Keeps new connections of any protocol from these IPVS services, and leaves the open ones alone.
/// The host's start from `addresses` for as long as it has them, so another's nat needs a masquerade.
pub fn detaching(services: &[Portal], addresses: &BTreeSet<IpAddr>) -> Vec<Table> {
    let rules = [vec![Tcp, Opens, In(TO_PORTAL)], vec![First, In(TO_PORTAL)]];
    let table = |family| Table {
        family,
        name: DETACHING.into(),
        sets: vec![
            (
                TO_PORTAL,
                services.iter().copied().map(Key::of_portal).collect(),
            ),
            (
                FROM_ADDRESS,
                addresses.iter().copied().map(Key::of_address).collect(),
            ),
        ],
        chains: vec![
            dropping(Hook::Input, BETWEEN_NAT_AND_IPVS, &rules),
            dropping(Hook::Output, BETWEEN_NAT_AND_IPVS, &rules),
            masquerading_the_host(),
        ],
    };
    let families: BTreeSet<_> = services.iter().map(|it| Family::of(it.address)).collect();
    families.into_iter().map(table).collect()
}

/// Drops a connection's packets, both ways, while it has IPVS's entry or none. Either end would
/// answer an untranslated packet with a reset. Each goes on as soon as it has its new entry.
pub fn pause(connections: &[Entry]) -> Vec<Table> {
    let services = connections
        .iter()
        .map(|it| it.original.destination)
        .collect();
    let servers = connections.iter().map(|it| it.reply.source).collect();
    let rules = [
        vec![Tcp, Continues, Untranslated, In(OPENED_TO_SERVICE)],
        vec![Tcp, State(state::INVALID), In(TO_SERVICE)],
        vec![
            Tcp,
            Continues,
            State(state::INVALID | state::NEW),
            In(FROM_SERVER),
        ],
    ];
    let table = |family| Table {
        family,
        name: PAUSE.into(),
        sets: vec![(TO_SERVICE, keys(&services)), (FROM_SERVER, keys(&servers))],
        chains: [Hook::Prerouting, Hook::Output]
            .map(|hook| dropping(hook, AFTER_CONNTRACK, &rules))
            .into(),
    };
    families(&services).into_iter().map(table).collect()
}

/// Netfilter tracks and translates only while some rule needs that, as this masquerade does. It
/// also serves the host's UDP sockets, and the drop keeps the node's own ports off these addresses.
pub fn lasting(family: Family, addresses: &BTreeSet<IpAddr>, sources: &BTreeSet<IpAddr>) -> Table {
    let unserved = [vec![State(state::NEW), In(TO_ADDRESS)]];
    let keys = |all: &BTreeSet<_>| all.iter().copied().map(Key::of_address).collect();
    Table {
        family,
        name: LASTING.into(),
        sets: vec![(TO_ADDRESS, keys(addresses)), (FROM_ADDRESS, keys(sources))],
        chains: vec![
            dropping(Hook::Input, AFTER_IPVS_AND_OTHERS_NAT, &unserved),
            masquerading_the_host(),
        ],
    }
}

/// Sends each socket's datagrams to its endpoint, unless another's nat rule has served them.
pub fn add_sockets(table: &mut Table, all: &BTreeSet<HeldSocket>) {
    let own: Vec<_> = all
        .iter()
        .filter(|it| it.ends.family() == table.family)
        .collect();
    if own.is_empty() {
        return;
    }
    let route = |socket: &&HeldSocket| {
        let Ends {
            source,
            destination,
        } = socket.ends;
        let packet = Packet {
            protocol: UDP,
            source,
            destination,
        };
        Key::of_packet(&packet, UDP_SOCKETS).leading_to(socket.endpoint)
    };
    let masqueraded = own.iter().filter(|it| it.is_masqueraded);
    table.sets.extend([
        (UDP_SOCKETS, own.iter().map(route).collect()),
        (
            UDP_MASQUERADED,
            masqueraded
                .map(|it| Key::of_socket(it.ends.source))
                .collect(),
        ),
    ]);
    let translate = (vec![Udp], Action::DestinationFrom(UDP_SOCKETS));
    let masquerade = (
        vec![Udp, Translated, In(UDP_MASQUERADED)],
        Action::Masquerade,
    );
    for (hook, rule) in [
        (Hook::Prerouting, translate.clone()),
        (Hook::Output, translate),
        (Hook::Postrouting, masquerade),
    ] {
        table.chains.push(Chain {
            hook,
            priority: AFTER_IPVS_AND_OTHERS_NAT,
            rules: vec![rule],
        });
    }
}

fn masquerading_the_host() -> Chain {
    let from_the_host = vec![Translated, In(FROM_ADDRESS)];
    Chain {
        hook: Hook::Postrouting,
        priority: AFTER_IPVS_AND_OTHERS_NAT,
        rules: vec![(from_the_host, Action::Masquerade)],
    }
}

fn dropping(hook: Hook, priority: i32, rules: &[Vec<Test>]) -> Chain {
    Chain {
        hook,
        priority,
        rules: rules.iter().map(|it| (it.clone(), Action::Drop)).collect(),
    }
}

fn keys(sockets: &BTreeSet<SocketAddr>) -> Vec<Key> {
    sockets.iter().copied().map(Key::of_socket).collect()
}

fn families(sockets: &BTreeSet<SocketAddr>) -> BTreeSet<Family> {
    sockets.iter().map(|it| Family::of(it.ip())).collect()
}
