//! An nftables table that the kernel deletes when this process ends, however it ends.
//!
//! Its rules act on the packets that are in one of its sets, and on no others.

use std::io;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use nix::libc;

use super::family_number;
use super::netlink::{ACK, Requests, Socket, Writer, netfilter_header};
use crate::model::Family;

const SUBSYSTEM: u16 = 10;
const NEW_TABLE: u16 = SUBSYSTEM << 8;
const NEW_CHAIN: u16 = SUBSYSTEM << 8 | 3;
const NEW_RULE: u16 = SUBSYSTEM << 8 | 6;
const NEW_SET: u16 = SUBSYSTEM << 8 | 9;
const NEW_ELEMENTS: u16 = SUBSYSTEM << 8 | 12;
const DELETE_ELEMENTS: u16 = SUBSYSTEM << 8 | 14;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const BATCH_HEADER: [u8; 4] = [0, 0, 0, SUBSYSTEM as u8];
const CREATE: u16 = libc::NLM_F_CREATE as u16;
const EXCLUSIVE: u16 = libc::NLM_F_EXCL as u16;
const APPEND: u16 = libc::NLM_F_APPEND as u16;

/// The first attribute of every object names its table.
const TABLE: u16 = 1;
const DATA_VALUE: u16 = 1;
const LIST_ITEM: u16 = 1;
const VERDICT_REGISTER: u32 = 0;
/// The first of the 32-bit registers. A longer value runs on into the next ones.
const REGISTER: u32 = 8;
/// So few that the longest keys fit in one attribute.
const ELEMENTS_AT_ONCE: usize = 1000;

/// Dropping it deletes the table.
pub struct TemporaryTable {
    socket: Socket,
    family: Family,
    name: String,
    chains: u32,
}

/// One direction of a connection, as its packets look at the rule's hook.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

#[derive(Clone, Copy)]
pub struct Set {
    pub name: &'static str,
    /// Otherwise it holds a packet whatever its source address.
    pub has_source_address: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    Prerouting = 0,
    Input = 1,
    Forward = 2,
    Output = 3,
    Postrouting = 4,
}

#[derive(Clone, Copy)]
pub enum Action {
    Drop,
    /// Binds the connection to the address that it has, so that no later nat chain sees it.
    KeepDestination,
    /// Tracks the connection's original direction in this zone. Needs a priority below -200.
    Zone(u16),
    /// Needs a priority below -200.
    DoNotTrack,
}

#[derive(Clone, Copy)]
enum Field {
    SourceAddress,
    DestinationAddress,
    Protocol,
    SourcePort,
    DestinationPort,
}

impl TemporaryTable {
    /// `None` where the kernel has no such tables: before Linux 5.13, or without nf_tables.
    pub fn create(family: Family, name: &str) -> Result<Option<Self>> {
        const FLAGS: u16 = 2;
        const HAS_OWNER: u32 = 2;
        Socket::ask_loading(|socket| {
            let mut table = Self {
                socket,
                family,
                name: name.to_owned(),
                chains: 0,
            };
            table.commit(NEW_TABLE, CREATE | EXCLUSIVE, |request| {
                request.u32(FLAGS, HAS_OWNER);
            })?;
            Ok(table)
        })
        .with_context(|| format!("cannot create the table {family} {name}"))
    }

    pub fn add_set(&mut self, set: Set) -> Result<()> {
        const NAME: u16 = 2;
        const KEY_TYPE: u16 = 4;
        const KEY_LENGTH: u16 = 5;
        const ID: u16 = 10;
        const BITS_PER_TYPE: u32 = 6;
        let (mut key_type, mut length) = (0, 0);
        for field in set.fields() {
            key_type = key_type << BITS_PER_TYPE | field.data_type(self.family);
            length += field.size(self.family).next_multiple_of(4);
        }
        self.commit(NEW_SET, CREATE, |request| {
            request.string(NAME, set.name);
            request.u32(KEY_TYPE, key_type);
            request.u32(KEY_LENGTH, length);
            request.u32(ID, 1);
        })
    }

    /// A base chain whose one rule acts on the packets in `set`.
    pub fn add_rule(&mut self, hook: Hook, priority: i32, set: Set, action: Action) -> Result<()> {
        const CHAIN_NAME: u16 = 3;
        const CHAIN_HOOK: u16 = 4;
        const CHAIN_TYPE: u16 = 7;
        const HOOK_NUMBER: u16 = 1;
        const HOOK_PRIORITY: u16 = 2;
        const RULE_CHAIN: u16 = 2;
        const RULE_EXPRESSIONS: u16 = 4;
        self.chains += 1;
        let (family, chain) = (self.family, format!("{}-{}", set.name, self.chains));
        let is_nat = matches!(action, Action::KeepDestination);
        self.commit(NEW_CHAIN, CREATE, |request| {
            request.string(CHAIN_NAME, &chain);
            request.string(CHAIN_TYPE, if is_nat { "nat" } else { "filter" });
            request.nested(CHAIN_HOOK, |place| {
                place.u32(HOOK_NUMBER, hook as u32);
                place.u32(HOOK_PRIORITY, priority.cast_unsigned());
            });
        })?;
        self.commit(NEW_RULE, CREATE | APPEND, |request| {
            request.string(RULE_CHAIN, &chain);
            request.nested(RULE_EXPRESSIONS, |rule| {
                set.look_up(rule, family);
                action.encode(rule, family);
            });
        })
    }

    /// Passes over packets of the other family.
    pub fn insert(&mut self, set: Set, packets: &[Packet]) -> Result<()> {
        self.change_elements(NEW_ELEMENTS, CREATE, set, packets)
    }

    /// Each must be in the set.
    pub fn remove(&mut self, set: Set, packets: &[Packet]) -> Result<()> {
        self.change_elements(DELETE_ELEMENTS, 0, set, packets)
    }

    fn change_elements(&mut self, kind: u16, flags: u16, set: Set, all: &[Packet]) -> Result<()> {
        const SET: u16 = 2;
        const ELEMENTS: u16 = 3;
        const KEY: u16 = 1;
        let is_own = |packet: &&Packet| Family::of(packet.destination.ip()) == self.family;
        let keys: Vec<_> = all.iter().filter(is_own).map(|it| set.key(it)).collect();
        // Without elements a delete would empty the set, and no chunk is empty.
        keys.chunks(ELEMENTS_AT_ONCE).try_for_each(|keys| {
            self.commit(kind, flags, |request| {
                request.string(SET, set.name);
                request.nested(ELEMENTS, |list| {
                    for key in keys {
                        list.nested(LIST_ITEM, |element| {
                            element.nested(KEY, |data| data.bytes(DATA_VALUE, key));
                        });
                    }
                });
            })
        })
    }

    fn commit(&mut self, kind: u16, flags: u16, fill: impl FnOnce(&mut Writer)) -> Result<()> {
        let mut batch = Requests::one(BATCH_BEGIN, 0, &BATCH_HEADER, |_| {});
        let header = netfilter_header(Some(self.family));
        batch.push(kind, flags | ACK, &header, |request| {
            request.string(TABLE, &self.name);
            fill(request);
        });
        batch.push(BATCH_END, 0, &BATCH_HEADER, |_| {});
        let mut codes = Vec::new();
        self.socket
            .submit(&batch, &mut |_, code| codes.push(code))?;
        if let Some(code) = codes.iter().find(|code| **code != 0) {
            return Err(io::Error::from_raw_os_error(*code).into());
        }
        ensure!(
            !codes.is_empty(),
            "the kernel did not answer the transaction"
        );
        Ok(())
    }
}

impl Set {
    fn fields(self) -> &'static [Field] {
        let all = &[
            Field::SourceAddress,
            Field::DestinationAddress,
            Field::Protocol,
            Field::SourcePort,
            Field::DestinationPort,
        ];
        &all[usize::from(!self.has_source_address)..]
    }

    /// Each field fills whole registers.
    fn key(self, packet: &Packet) -> Vec<u8> {
        let octets = |socket: SocketAddr| match socket.ip() {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let mut key = Vec::new();
        for field in self.fields() {
            match field {
                Field::SourceAddress => key.extend(octets(packet.source)),
                Field::DestinationAddress => key.extend(octets(packet.destination)),
                Field::Protocol => key.push(packet.protocol),
                Field::SourcePort => key.extend(packet.source.port().to_be_bytes()),
                Field::DestinationPort => key.extend(packet.destination.port().to_be_bytes()),
            }
            key.resize(key.len().next_multiple_of(4), 0);
        }
        key
    }

    fn look_up(self, rule: &mut Writer, family: Family) {
        const SET: u16 = 1;
        const SOURCE_REGISTER: u16 = 2;
        let mut register = REGISTER;
        for field in self.fields() {
            field.load(rule, family, register);
            register += field.size(family).div_ceil(4);
        }
        expression(rule, "lookup", |lookup| {
            lookup.string(SET, self.name);
            lookup.u32(SOURCE_REGISTER, REGISTER);
        });
    }
}

impl Field {
    fn size(self, family: Family) -> u32 {
        match (self, family) {
            (Self::SourceAddress | Self::DestinationAddress, Family::Ip) => 4,
            (Self::SourceAddress | Self::DestinationAddress, Family::Ip6) => 16,
            (Self::Protocol, _) => 1,
            (Self::SourcePort | Self::DestinationPort, _) => 2,
        }
    }

    /// The kernel only stores it, but `nft list ruleset` cannot print a set without it.
    fn data_type(self, family: Family) -> u32 {
        match (self, family) {
            (Self::SourceAddress | Self::DestinationAddress, Family::Ip) => 7,
            (Self::SourceAddress | Self::DestinationAddress, Family::Ip6) => 8,
            (Self::Protocol, _) => 12,
            (Self::SourcePort | Self::DestinationPort, _) => 13,
        }
    }

    fn load(self, rule: &mut Writer, family: Family, register: u32) {
        const NETWORK_HEADER: u32 = 1;
        const TRANSPORT_HEADER: u32 = 2;
        const META_PROTOCOL: u32 = 16;
        let (header, offset) = match (self, family) {
            (Self::SourceAddress, Family::Ip) => (NETWORK_HEADER, 12),
            (Self::SourceAddress, Family::Ip6) => (NETWORK_HEADER, 8),
            (Self::DestinationAddress, Family::Ip) => (NETWORK_HEADER, 16),
            (Self::DestinationAddress, Family::Ip6) => (NETWORK_HEADER, 24),
            (Self::SourcePort, _) => (TRANSPORT_HEADER, 0),
            (Self::DestinationPort, _) => (TRANSPORT_HEADER, 2),
            (Self::Protocol, _) => return of_numbers(rule, "meta", &[register, META_PROTOCOL]),
        };
        of_numbers(
            rule,
            "payload",
            &[register, header, offset, self.size(family)],
        );
    }
}

impl Action {
    fn encode(self, rule: &mut Writer, family: Family) {
        const DATA_VERDICT: u16 = 2;
        const VERDICT_CODE: u16 = 1;
        const DESTINATION_NAT: u32 = 1;
        const CT_KEY: u16 = 2;
        const CT_DIRECTION: u16 = 3;
        const CT_SOURCE_REGISTER: u16 = 4;
        const KEY_ZONE: u32 = 17;
        const ORIGINAL: u8 = 0;
        match self {
            Self::Drop => immediate(rule, VERDICT_REGISTER, |data| {
                data.nested(DATA_VERDICT, |verdict| {
                    verdict.u32(VERDICT_CODE, libc::NF_DROP as u32);
                });
            }),
            Self::KeepDestination => {
                Field::DestinationAddress.load(rule, family, REGISTER);
                let family = family_number(family).into();
                of_numbers(rule, "nat", &[DESTINATION_NAT, family, REGISTER]);
            }
            Self::Zone(zone) => {
                immediate(rule, REGISTER, |data| {
                    data.bytes(DATA_VALUE, &zone.to_ne_bytes());
                });
                expression(rule, "ct", |ct| {
                    ct.u32(CT_KEY, KEY_ZONE);
                    ct.bytes(CT_DIRECTION, &[ORIGINAL]);
                    ct.u32(CT_SOURCE_REGISTER, REGISTER);
                });
            }
            Self::DoNotTrack => of_numbers(rule, "notrack", &[]),
        }
    }
}

fn expression(rule: &mut Writer, name: &str, fill: impl FnOnce(&mut Writer)) {
    const NAME: u16 = 1;
    const DATA: u16 = 2;
    rule.nested(LIST_ITEM, |expression| {
        expression.string(NAME, name);
        expression.nested(DATA, |data| fill(data));
    });
}

/// An expression whose attributes, from the first on, are these.
fn of_numbers(rule: &mut Writer, name: &str, numbers: &[u32]) {
    expression(rule, name, |data| {
        (1..)
            .zip(numbers)
            .for_each(|(kind, number)| data.u32(kind, *number));
    });
}

fn immediate(rule: &mut Writer, register: u32, fill: impl FnOnce(&mut Writer)) {
    const DESTINATION_REGISTER: u16 = 1;
    const DATA: u16 = 2;
    expression(rule, "immediate", |immediate| {
        immediate.u32(DESTINATION_REGISTER, register);
        immediate.nested(DATA, |data| fill(data));
    });
}
