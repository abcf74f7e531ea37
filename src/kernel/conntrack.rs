//! Connection tracking: finding flows by where they were addressed, deleting them one by one, and
//! creating translated ones.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use netlink_packet_core::{NLA_F_NESTED, NLM_F_EXCL};
use nix::libc;
use serde::{Deserialize, Serialize};

use super::netlink::{Attributes, DUMP, Requests, Socket, Writer, netfilter_header};
use super::{CREATE, ip_at, octets, sysctl};
use crate::model::{Family, Portal, TCP};

/// The first request loads it, where it is a module.
pub const MODULE: &str = "nf_conntrack_netlink";
/// So few that an error for each still fits in the default receive buffer.
pub const MOST_CREATED_AT_ONCE: usize = 64;

const NEW: u16 = 1 << 8;
pub(super) const GET: u16 = 1 << 8 | 1;
const DELETE: u16 = 1 << 8 | 2;
pub(super) const ORIGINAL_TUPLE: u16 = 1;
const REPLY_TUPLE: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_STATE: u16 = 4;
const SOURCE_NAT: u16 = 6;
const TIMEOUT: u16 = 7;
const MARK: u16 = 8;
const ID: u16 = 12;
const DESTINATION_NAT: u16 = 13;
const ZONE: u16 = 18;
const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_PORTS: u16 = 2;
const TUPLE_ZONE: u16 = 3;
const PROTOCOL: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
const OF_TCP: u16 = 1;
const TCP_STATE: u16 = 1;
const TCP_SCALE_EACH_WAY: [u16; 2] = [2, 3];
const TCP_FLAGS_EACH_WAY: [u16; 2] = [4, 5];
/// Conntrack does not check the sequence numbers, whose history it does not know.
const LIBERAL: u8 = 8;
const SCALES_WINDOW: u8 = 1;
/// Conntrack stops following a connection that leaves the window it knows, takes its data for
/// unacknowledged, and forgets it after five quiet minutes. No connection leaves the largest.
const LARGEST_SCALE: u8 = 14;

const SEEN_REPLY: u32 = 1 << 1;
const ASSURED: u32 = 1 << 2;
const CONFIRMED: u32 = 1 << 3;
const HAS_DESTINATION_NAT: u32 = 1 << 5;

pub mod tcp {
    pub const SYN_SENT: u8 = 1;
    pub const ESTABLISHED: u8 = 3;
    pub const LAST_ACK: u8 = 6;
    pub const TIME_WAIT: u8 = 7;
    pub const CLOSE: u8 = 8;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ends {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

/// What it takes to make a TCP flow anew.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub original: Ends,
    pub reply: Ends,
    /// Conntrack's own number for it, or zero for another protocol.
    pub tcp_state: u8,
    pub seconds_left: u32,
    pub mark: u32,
}

pub struct Flow {
    pub protocol: u8,
    pub entry: Entry,
    /// In both directions, as `create` makes it.
    pub is_liberal: bool,
    pub is_in_a_zone: bool,
    pub key: Key,
    status: u32,
}

/// What it takes to delete a flow.
pub struct Key {
    family: Family,
    /// As dumped, since a one-way zone sits inside it.
    tuple: Box<[u8]>,
    zone: Option<[u8; 2]>,
    /// Keeps a newer flow with the same tuple from being deleted.
    id: [u8; 4],
}

impl Flow {
    /// Whether its destination was changed, by netfilter or by IPVS.
    pub fn is_translated(&self) -> bool {
        self.entry.reply.source != self.entry.original.destination
    }

    pub fn has_destination_nat(&self) -> bool {
        self.status & HAS_DESTINATION_NAT != 0
    }

    pub fn is_answered(&self) -> bool {
        self.status & SEEN_REPLY != 0
    }

    /// Whether it is a TCP connection that has not closed both ways.
    pub fn is_open(&self) -> bool {
        (tcp::SYN_SENT..=tcp::LAST_ACK).contains(&self.entry.tcp_state)
    }
}

impl Ends {
    pub fn portal(&self, protocol: u8) -> Portal {
        Portal {
            address: self.destination.ip(),
            protocol,
            port: self.destination.port(),
        }
    }

    fn reversed(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
        }
    }

    pub fn family(&self) -> Family {
        Family::of(self.source.ip())
    }
}

impl fmt::Display for Ends {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} to {}", self.source, self.destination)
    }
}

/// Answers without loading anything.
pub fn is_empty() -> Result<bool> {
    Ok(sysctl::read("net.netfilter.nf_conntrack_count")?.is_none_or(|count| count == "0"))
}

/// For how many seconds a TCP connection that has ended stays listed, by its state.
pub fn lingering() -> Result<BTreeMap<u8, u32>> {
    let mut seconds = BTreeMap::new();
    for (state, name) in [(tcp::TIME_WAIT, "time_wait"), (tcp::CLOSE, "close")] {
        if let Some(value) =
            sysctl::read(&format!("net.netfilter.nf_conntrack_tcp_timeout_{name}"))?
        {
            seconds.insert(state, value.parse()?);
        }
    }
    Ok(seconds)
}

/// The flows whose original destination is `wanted`, in any zone. `None` where the kernel has no
/// netlink interface to them.
pub fn find(wanted: impl FnMut(Portal) -> bool) -> Result<Option<Vec<Flow>>> {
    collect(wanted, Some)
}

/// As `find`, for flows that are only to be deleted, and may be a million.
pub fn keys(
    wanted: impl FnMut(Portal) -> bool,
    goes: impl Fn(&Flow) -> bool,
) -> Result<Option<Vec<Key>>> {
    collect(wanted, |flow| goes(&flow).then_some(flow.key))
}

/// As `find`, and keeps none of them.
pub fn visit(wanted: impl FnMut(Portal) -> bool, mut note: impl FnMut(Flow)) -> Result<()> {
    collect(wanted, |flow| {
        note(flow);
        None::<()>
    })
    .map(drop)
}

fn collect<T>(
    mut wanted: impl FnMut(Portal) -> bool,
    mut keep: impl FnMut(Flow) -> Option<T>,
) -> Result<Option<Vec<T>>> {
    Socket::ask_loading(|mut socket| {
        let mut kept = Vec::new();
        socket.query(
            &Requests::one(GET, DUMP, &netfilter_header(None), |_| {}),
            |payload| {
                kept.extend(decode(payload, &mut wanted)?.and_then(&mut keep));
                Ok(())
            },
        )?;
        Ok(kept)
    })
}

pub fn delete(keys: &[Key], deleted: &mut dyn FnMut(&Key)) -> Result<()> {
    Socket::netfilter()?.delete_each(keys, encode_delete, libc::ENOENT, deleted)
}

/// Requests for entries that netfilter translates as their two directions show. They are encoded
/// beforehand, for a caller that must be quick.
pub struct Creation {
    entries: Vec<Entry>,
    requests: Requests,
}

impl Creation {
    pub fn of(entries: &[Entry]) -> Self {
        let mut requests = Requests::default();
        entries
            .iter()
            .for_each(|it| encode_create(&mut requests, it));
        Self {
            entries: entries.to_vec(),
            requests,
        }
    }

    /// Returns those that were not created, each with the kernel's error code.
    pub fn send(&self, socket: &mut Socket) -> Result<Vec<(Entry, i32)>> {
        let mut refused = Vec::new();
        let complete = socket.submit(&self.requests, &mut |position, code| {
            refused.push((self.entries[position], code));
        })?;
        ensure!(complete, "the kernel dropped some of its answers");
        Ok(refused)
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }
}

pub fn decode(payload: &[u8], wanted: impl FnOnce(Portal) -> bool) -> Result<Option<Flow>> {
    let flow = Attributes::of_message(payload)?;
    let there = flow.nested(ORIGINAL_TUPLE)?;
    let found = decode_tuple(&there)?.filter(|(protocol, ends)| wanted(ends.portal(*protocol)));
    let Some((protocol, original)) = found else {
        return Ok(None);
    };
    let back = flow.nested(REPLY_TUPLE)?;
    let (_, reply) = decode_tuple(&back)?.context("a flow without a reply")?;
    let tcp = flow.nested(PROTOCOL_STATE)?.nested(OF_TCP)?;
    let zones = [flow.u16(ZONE), there.u16(TUPLE_ZONE), back.u16(TUPLE_ZONE)];
    Ok(Some(Flow {
        protocol,
        entry: Entry {
            original,
            reply,
            tcp_state: tcp.u8(TCP_STATE).unwrap_or(0),
            seconds_left: flow.u32(TIMEOUT).unwrap_or(0),
            mark: flow.u32(MARK).unwrap_or(0),
        },
        is_liberal: TCP_FLAGS_EACH_WAY
            .iter()
            .all(|way| tcp.u8(*way).unwrap_or(0) & LIBERAL != 0),
        is_in_a_zone: zones.iter().any(Option::is_some),
        status: flow.u32(STATUS).unwrap_or(0),
        key: Key {
            family: original.family(),
            tuple: flow.require(ORIGINAL_TUPLE)?.into(),
            zone: flow.array(ZONE),
            id: flow.array(ID).context("a flow without an id")?,
        },
    }))
}

/// The attributes of a tuple's source and destination address.
fn address_kinds(family: Family) -> [u16; 2] {
    if family == Family::Ip { [1, 2] } else { [3, 4] }
}

/// `None` for a protocol without ports.
fn decode_tuple(tuple: &Attributes) -> Result<Option<(u8, Ends)>> {
    let (addresses, ports) = (tuple.nested(TUPLE_ADDRESSES)?, tuple.nested(TUPLE_PORTS)?);
    Ok(Family::BOTH.into_iter().find_map(|family| {
        let end = |address, port| {
            let address = ip_at(family, addresses.get(address)?)?;
            Some(SocketAddr::new(address, ports.u16(port)?))
        };
        let [source, destination] = address_kinds(family);
        let ends = Ends {
            source: end(source, SOURCE_PORT)?,
            destination: end(destination, DESTINATION_PORT)?,
        };
        Some((ports.u8(PROTOCOL)?, ends))
    }))
}

fn encode_delete(requests: &mut Requests, flow: &Key) {
    let header = netfilter_header(Some(flow.family));
    requests.push(DELETE, 0, &header, |request| {
        request.bytes(ORIGINAL_TUPLE | NLA_F_NESTED, &flow.tuple);
        request.bytes(ID, &flow.id);
        if let Some(zone) = flow.zone {
            request.bytes(ZONE, &zone);
        }
    });
}

/// The kernel sets the NAT bits only where it changes the reply tuple itself. The source is always
/// named: left to itself, the kernel would settle a clash by moving the port.
fn encode_create(requests: &mut Requests, entry: &Entry) {
    let header = netfilter_header(Some(entry.original.family()));
    requests.push(NEW, CREATE | NLM_F_EXCL, &header, |request| {
        encode_tuple(request, ORIGINAL_TUPLE, TCP, entry.original);
        encode_tuple(request, REPLY_TUPLE, TCP, entry.original.reversed());
        encode_nat(request, DESTINATION_NAT, entry.reply.source);
        encode_nat(request, SOURCE_NAT, entry.reply.destination);
        request.bytes(STATUS, &(CONFIRMED | ASSURED | SEEN_REPLY).to_be_bytes());
        request.bytes(TIMEOUT, &entry.seconds_left.to_be_bytes());
        request.bytes(MARK, &entry.mark.to_be_bytes());
        request.nested(PROTOCOL_STATE, |state| {
            state.nested(OF_TCP, |tcp| {
                tcp.bytes(TCP_STATE, &[entry.tcp_state]);
                for (scale, flags) in TCP_SCALE_EACH_WAY.into_iter().zip(TCP_FLAGS_EACH_WAY) {
                    tcp.bytes(scale, &[LARGEST_SCALE]);
                    // The bits, and which of them to set.
                    tcp.bytes(flags, &[LIBERAL | SCALES_WINDOW; 2]);
                }
            });
        });
    });
}

pub(super) fn encode_tuple(request: &mut Writer, kind: u16, protocol: u8, ends: Ends) {
    let Ends {
        source,
        destination,
    } = ends;
    let [from, to] = address_kinds(Family::of(source.ip()));
    request.nested(kind, |tuple| {
        tuple.nested(TUPLE_ADDRESSES, |addresses| {
            addresses.bytes(from, &octets(source.ip()));
            addresses.bytes(to, &octets(destination.ip()));
        });
        tuple.nested(TUPLE_PORTS, |ports| {
            ports.bytes(PROTOCOL, &[protocol]);
            ports.bytes(SOURCE_PORT, &source.port().to_be_bytes());
            ports.bytes(DESTINATION_PORT, &destination.port().to_be_bytes());
        });
    });
}

/// A range whose end is left out is a range of one.
fn encode_nat(request: &mut Writer, kind: u16, to: SocketAddr) {
    const PORTS: u16 = 3;
    const FIRST_PORT: u16 = 1;
    let first_address = if to.is_ipv4() { 1 } else { 4 };
    request.nested(kind, |range| {
        range.bytes(first_address, &octets(to.ip()));
        range.nested(PORTS, |it| it.bytes(FIRST_PORT, &to.port().to_be_bytes()));
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delete_carries_tuple_zone_and_id() {
        let ends = Ends {
            source: ([10, 0, 0, 1], 1).into(),
            destination: ([10, 0, 0, 2], 2).into(),
        };
        let mut dumped = Requests::one(NEW, 0, &netfilter_header(None), |flow| {
            encode_tuple(flow, ORIGINAL_TUPLE, TCP, ends);
            encode_tuple(flow, REPLY_TUPLE, TCP, ends.reversed());
            flow.bytes(ZONE, &[0, 7]);
            flow.bytes(ID, &[1; 4]);
        });
        let flow = decode(&dumped.bytes()[16..], |_| true).unwrap().unwrap();
        let tuple = dumped.first().1.get(ORIGINAL_TUPLE).unwrap().to_vec();
        dumped = Requests::default();
        encode_delete(&mut dumped, &flow.key);
        let (header, request) = dumped.first();
        assert_eq!(header, [2, 0, 0, 0]);
        assert_eq!(request.get(1), Some(&tuple[..]));
        assert_eq!(
            (request.u16(18), request.array(12)),
            (Some(7), Some([1; 4]))
        );
    }
}
