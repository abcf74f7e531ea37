//! Asking conntrack about one flow, which needs no dump of the table.

use super::conntrack::{self, Ends, GET, ORIGINAL_TUPLE};
use super::netlink::{ACK, Requests, Socket, netfilter_header};
use super::own_table::Packet;

pub struct Tracked(Socket);

impl Tracked {
    /// `None` where there is nothing to ask about, or nobody to ask.
    pub fn open() -> Option<Self> {
        let has_flows = !conntrack::is_empty().ok()?;
        has_flows.then(Socket::netfilter)?.ok().map(Self)
    }

    /// Whether an entry of the default zone would take the packet. False if the kernel does not say.
    pub fn has(&mut self, packet: &Packet) -> bool {
        let ends = Ends {
            source: packet.source,
            destination: packet.destination,
        };
        let request = Requests::one(GET, ACK, &netfilter_header(Some(ends.family())), |writer| {
            conntrack::encode_tuple(writer, ORIGINAL_TUPLE, packet.protocol, ends);
        });
        self.0.query(&request, |_| Ok(())).is_ok()
    }
}
