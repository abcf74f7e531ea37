//! Asking conntrack about one flow, which needs no dump of the table.

use std::net::IpAddr;

use super::conntrack;
use super::netlink::{ACK, Requests, Socket, Writer, netfilter_header};
use super::temporary_table::Packet;
use crate::model::Family;

const GET: u16 = 1 << 8 | 1;
const ORIGINAL_TUPLE: u16 = 1;
const ADDRESSES: u16 = 1;
const PORTS: u16 = 2;
const PROTOCOL: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;

pub struct Tracked(Socket);

impl Tracked {
    /// `None` where there is nothing to ask about, or nobody to ask.
    pub fn open() -> Option<Self> {
        let has_flows = !conntrack::is_empty().ok()?;
        has_flows.then(Socket::netfilter)?.ok().map(Self)
    }

    /// Whether an entry of the default zone would take the packet. False if the kernel does not say.
    pub fn has(&mut self, packet: &Packet) -> bool {
        let header = netfilter_header(Some(Family::of(packet.source.ip())));
        let request = Requests::one(GET, ACK, &header, |request| {
            request.nested(ORIGINAL_TUPLE, |tuple| {
                tuple.nested(ADDRESSES, |addresses| {
                    address(addresses, 1, packet.source.ip());
                    address(addresses, 2, packet.destination.ip());
                });
                tuple.nested(PORTS, |ports| {
                    ports.bytes(PROTOCOL, &[packet.protocol]);
                    ports.bytes(SOURCE_PORT, &packet.source.port().to_be_bytes());
                    ports.bytes(DESTINATION_PORT, &packet.destination.port().to_be_bytes());
                });
            });
        });
        self.0.query(&request, |_| Ok(())).is_ok()
    }
}

/// IPv6's two attributes follow IPv4's.
fn address(addresses: &mut Writer, kind: u16, address: IpAddr) {
    match address {
        IpAddr::V4(address) => addresses.bytes(kind, &address.octets()),
        IpAddr::V6(address) => addresses.bytes(kind + 2, &address.octets()),
    }
}
