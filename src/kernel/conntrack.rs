//! Connection tracking: finding flows by where they were addressed, and deleting them one by one.

use anyhow::{Context, Result};
use netlink_packet_core::NLA_F_NESTED;
use nix::libc;

use super::netlink::{Attributes, DUMP, Requests, Socket, netfilter_header};
use super::{ip_at, sysctl};
use crate::model::{Family, Portal};

/// The first request loads it, where it is a module.
pub const MODULE: &str = "nf_conntrack_netlink";

const GET: u16 = 1 << 8 | 1;
const DELETE: u16 = 1 << 8 | 2;
const ORIGINAL_TUPLE: u16 = 1;
const REPLY_TUPLE: u16 = 2;
const STATUS: u16 = 3;
const ID: u16 = 12;
const ZONE: u16 = 18;
const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_PORTS: u16 = 2;
const DESTINATIONS: [(u16, Family); 2] = [(2, Family::Ip), (4, Family::Ip6)];
const SOURCES: [(u16, Family); 2] = [(1, Family::Ip), (3, Family::Ip6)];
const PROTOCOL: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;

const SEEN_REPLY: u32 = 1 << 1;

pub struct Flow {
    /// The first packet's destination was changed, by netfilter or by IPVS.
    pub is_translated: bool,
    pub is_answered: bool,
    family: Family,
    /// As dumped, since a one-way zone sits inside it.
    tuple: Box<[u8]>,
    zone: Option<[u8; 2]>,
    /// Keeps a newer flow with the same tuple from being deleted.
    id: [u8; 4],
}

/// Answers without loading anything.
pub fn is_empty() -> Result<bool> {
    Ok(sysctl::read("net.netfilter.nf_conntrack_count")?.is_none_or(|count| count == "0"))
}

/// The flows whose original destination is `wanted`, in any zone. `None` where the kernel has no
/// netlink interface to them.
pub fn find(wanted: impl Fn(Portal) -> bool) -> Result<Option<Vec<Flow>>> {
    Socket::ask_loading(|mut socket| {
        let mut flows = Vec::new();
        socket.query(
            &Requests::one(GET, DUMP, &netfilter_header(None), |_| {}),
            |payload| {
                flows.extend(decode(payload, &wanted)?);
                Ok(())
            },
        )?;
        Ok(flows)
    })
}

pub fn delete(flows: &[Flow], deleted: &mut dyn FnMut(&Flow)) -> Result<()> {
    Socket::netfilter()?.delete_each(flows, encode_delete, libc::ENOENT, deleted)
}

pub fn decode(payload: &[u8], wanted: impl Fn(Portal) -> bool) -> Result<Option<Flow>> {
    let flow = Attributes::of_message(payload)?;
    let tuple = flow.nested(ORIGINAL_TUPLE)?;
    let (addresses, ports) = (tuple.nested(TUPLE_ADDRESSES)?, tuple.nested(TUPLE_PORTS)?);
    let address = DESTINATIONS
        .iter()
        .find_map(|(kind, family)| ip_at(*family, addresses.get(*kind)?));
    match (address, ports.u8(PROTOCOL), ports.u16(DESTINATION_PORT)) {
        (Some(address), Some(protocol), Some(port))
            if wanted(Portal {
                address,
                protocol,
                port,
            }) =>
        {
            let reply = flow.nested(REPLY_TUPLE)?;
            let answering = reply.nested(TUPLE_ADDRESSES)?;
            let server = SOURCES
                .iter()
                .find_map(|(kind, family)| ip_at(*family, answering.get(*kind)?));
            let server_port = reply.nested(TUPLE_PORTS)?.u16(SOURCE_PORT);
            Ok(Some(Flow {
                is_translated: (server, server_port) != (Some(address), Some(port)),
                is_answered: flow.u32(STATUS).unwrap_or(0) & SEEN_REPLY != 0,
                family: Family::of(address),
                tuple: flow.require(ORIGINAL_TUPLE)?.into(),
                zone: flow.array(ZONE),
                id: flow.array(ID).context("a flow without an id")?,
            }))
        }
        _ => Ok(None),
    }
}

fn encode_delete(requests: &mut Requests, flow: &Flow) {
    requests.push(DELETE, 0, &netfilter_header(Some(flow.family)), |request| {
        request.bytes(ORIGINAL_TUPLE | NLA_F_NESTED, &flow.tuple);
        request.bytes(ID, &flow.id);
        if let Some(zone) = flow.zone {
            request.bytes(ZONE, &zone);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delete_carries_tuple_zone_and_id() {
        let flow = Flow {
            is_translated: false,
            is_answered: false,
            family: Family::Ip,
            tuple: [9; 8].into(),
            zone: Some([0, 7]),
            id: [1; 4],
        };
        let mut requests = Requests::default();
        encode_delete(&mut requests, &flow);
        let (header, request) = requests.first();
        assert_eq!(header, [2, 0, 0, 0]);
        assert_eq!(request.get(1), Some(&[9; 8][..]));
        assert_eq!(
            (request.u16(18), request.array(12)),
            (Some(7), Some([1; 4]))
        );
    }
}
