//! What a rule tests and does, as nftables' expressions.

use std::net::{IpAddr, SocketAddr};
use std::time::SystemTime;

use nix::libc;

use super::LIST_ITEM;
use crate::kernel::netlink::Writer;
use crate::kernel::{family_number, octets};
use crate::model::{Family, Portal, TCP, UDP};

/// The first of the 32-bit registers. A longer value runs on into the next ones.
const REGISTER: u32 = 8;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const DATA_VALUE: u16 = 1;
const CT_DIRECTION: u16 = 3;
const ORIGINAL: u8 = 0;
const EQUALS: u32 = 0;
const DIFFERS: u32 = 1;

/// One direction of a connection, as its packets look at the rule's hook.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

#[derive(Clone, Copy)]
pub enum Field {
    SourceAddress,
    DestinationAddress,
    Protocol,
    SourcePort,
    DestinationPort,
    /// Where the connection's first packet was addressed to.
    OriginalAddress,
    OriginalPort,
}

/// Two with one name, and fields of the same sizes, look different things up in the same set.
#[derive(Clone, Copy)]
pub struct Set {
    pub name: &'static str,
    pub fields: &'static [Field],
}

#[derive(Clone)]
pub struct Key {
    pub(super) family: Family,
    pub(super) bytes: Vec<u8>,
    /// What a map has for it.
    pub(super) value: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub enum Test {
    Tcp,
    Udp,
    /// A SYN without an ACK, and any other segment. Only after `Tcp`.
    Opens,
    Continues,
    /// Any of these bits of `state`.
    State(u32),
    /// Whether netfilter translates the connection's destination.
    Translated,
    Untranslated,
    /// Whether no earlier packet of its flow has passed.
    First,
    /// Anything but a SYN with an ACK. Only after `Tcp`.
    NotSynAck,
    /// Whether conntrack has seen enough of both directions to take the connection for settled.
    Assured,
    /// Whether no earlier nat chain has bound the connection. It makes its own chain a nat chain,
    /// and the kernel shows those nothing else.
    Unbound,
    /// Whether its TTL or hop limit differs from this in the last five bits at most.
    HopLimitNear(u8),
    In(Set),
    NotIn(Set),
    /// None of these bits is in the packet's mark.
    Unmarked(u32),
    /// By the node's clock. That came with Linux 5.4.
    Before(SystemTime),
    InBy(DeviceStart),
    OutBy(DeviceStart),
    /// Its source address is not one of the node's.
    FromElsewhere,
    /// A socket on the node has sent it.
    FromAProgram,
}

/// How a device's name begins.
#[derive(Clone, Copy)]
pub struct DeviceStart([u8; libc::IFNAMSIZ], usize);

impl DeviceStart {
    fn new(text: &str) -> Self {
        let bytes = std::array::from_fn(|at| *text.as_bytes().get(at).unwrap_or(&0));
        Self(bytes, text.len().clamp(1, libc::IFNAMSIZ))
    }

    fn compare(self, rule: &mut Writer, key: i32) {
        of_numbers(rule, "meta", &[REGISTER, key.cast_unsigned()]);
        compare(rule, EQUALS, &self.0[..self.1]);
    }
}

pub mod state {
    pub const INVALID: u32 = 1;
    pub const ESTABLISHED: u32 = 2;
    pub const NEW: u32 = 8;
}

#[derive(Clone, Copy)]
pub enum Action {
    Drop,
    Return,
    /// Counts the packet under its key, and returns. With no `room` for a new key, the next rule follows.
    Count {
        set: Set,
        room: u32,
    },
    Masquerade,
    /// Binds the connection to the address that it has, so that no later nat chain sees it.
    KeepDestination,
    /// Sends the connection to the address and port that this map has for it.
    DestinationFrom(Set),
    /// Tracks the connection's original direction in this zone. Needs a priority below -200.
    Zone(u16),
    /// Needs a priority below -200.
    DoNotTrack,
}

enum Lookup {
    Present,
    Absent,
    /// Loads what a map has for the key.
    Value,
}

impl Key {
    pub fn of_address(address: IpAddr) -> Self {
        Self::of(address, [octets(address)])
    }

    pub fn of_socket(socket: SocketAddr) -> Self {
        Self::of(socket.ip(), [octets(socket.ip()), port(socket)])
    }

    /// For the fields of an address, a protocol and a port.
    pub fn of_portal(portal: Portal) -> Self {
        let (protocol, port) = (vec![portal.protocol], portal.port.to_be_bytes().into());
        Self::of(portal.address, [octets(portal.address), protocol, port])
    }

    pub fn of_packet(packet: &Packet, set: Set) -> Self {
        let part = |field: &Field| match field {
            Field::SourceAddress => octets(packet.source.ip()),
            Field::DestinationAddress | Field::OriginalAddress => octets(packet.destination.ip()),
            Field::Protocol => vec![packet.protocol],
            Field::SourcePort => port(packet.source),
            Field::DestinationPort | Field::OriginalPort => port(packet.destination),
        };
        Self::of(packet.destination.ip(), set.fields.iter().map(part))
    }

    /// Makes it a key of a map, for `Action::DestinationFrom`.
    pub fn leading_to(self, destination: SocketAddr) -> Self {
        let value = Some(Self::of_socket(destination).bytes);
        Self { value, ..self }
    }

    /// Each part fills whole registers.
    fn of(address: IpAddr, parts: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let mut bytes = Vec::new();
        for part in parts {
            bytes.extend(part);
            bytes.resize(bytes.len().next_multiple_of(4), 0);
        }
        let family = Family::of(address);
        Self {
            family,
            bytes,
            value: None,
        }
    }
}

fn port(socket: SocketAddr) -> Vec<u8> {
    socket.port().to_be_bytes().into()
}

impl Set {
    /// The kernel only stores the type, but `nft list ruleset` cannot print a set without it.
    pub(super) fn key_type_and_length(self, family: Family) -> (u32, u32) {
        const BITS_PER_TYPE: u32 = 6;
        self.fields.iter().fold((0, 0), |(all, length), field| {
            let (data_type, size) = field.type_and_size(family);
            let length = length + size.next_multiple_of(4);
            (all << BITS_PER_TYPE | data_type, length)
        })
    }

    fn load_key(self, rule: &mut Writer, family: Family) {
        let mut register = REGISTER;
        for field in self.fields {
            field.load(rule, family, register);
            register += field.type_and_size(family).1.div_ceil(4);
        }
    }

    fn look_up(self, rule: &mut Writer, family: Family, wanted: Lookup) {
        const SET: u16 = 1;
        const SOURCE_REGISTER: u16 = 2;
        const DESTINATION_REGISTER: u16 = 3;
        const FLAGS: u16 = 5;
        const INVERTED: u32 = 1;
        self.load_key(rule, family);
        expression(rule, "lookup", |lookup| {
            lookup.string(SET, self.name);
            lookup.u32(SOURCE_REGISTER, REGISTER);
            match wanted {
                Lookup::Present => {}
                Lookup::Absent => lookup.u32(FLAGS, INVERTED),
                Lookup::Value => lookup.u32(DESTINATION_REGISTER, REGISTER),
            }
        });
    }

    fn count(self, rule: &mut Writer, family: Family) {
        const SET: u16 = 1;
        const OPERATION: u16 = 3;
        const KEY_REGISTER: u16 = 4;
        const OF_EACH_ELEMENT: u16 = 7;
        const EXPRESSION_NAME: u16 = 1;
        self.load_key(rule, family);
        expression(rule, "dynset", |dynset| {
            dynset.string(SET, self.name);
            dynset.u32(OPERATION, libc::NFT_DYNSET_OP_ADD.cast_unsigned());
            dynset.u32(KEY_REGISTER, REGISTER);
            dynset.nested(OF_EACH_ELEMENT, |it| it.string(EXPRESSION_NAME, "counter"));
        });
    }
}

impl Field {
    fn type_and_size(self, family: Family) -> (u32, u32) {
        match self {
            Self::Protocol => (12, 1),
            Self::SourcePort | Self::DestinationPort | Self::OriginalPort => (13, 2),
            _ if family == Family::Ip => (7, 4),
            _ => (8, 16),
        }
    }

    fn load(self, rule: &mut Writer, family: Family, register: u32) {
        const META_PROTOCOL: u32 = 16;
        const CT_DESTINATION_PORT: u32 = 12;
        let by_family = |ip, ip6| if family == Family::Ip { ip } else { ip6 };
        let of_first_packet = |rule: &mut Writer, key| {
            expression(rule, "ct", |ct| {
                numbers(ct, &[register, key]);
                ct.bytes(CT_DIRECTION, &[ORIGINAL]);
            });
        };
        let (header, offset) = match self {
            Self::SourceAddress => (NETWORK_HEADER, by_family(12, 8)),
            Self::DestinationAddress => (NETWORK_HEADER, by_family(16, 24)),
            Self::SourcePort => (TRANSPORT_HEADER, 0),
            Self::DestinationPort => (TRANSPORT_HEADER, 2),
            // The kernel reads that without a call. IPv6 may have other headers in between.
            Self::Protocol if family == Family::Ip => (NETWORK_HEADER, 9),
            Self::Protocol => return of_numbers(rule, "meta", &[register, META_PROTOCOL]),
            Self::OriginalAddress => return of_first_packet(rule, by_family(20, 22)),
            Self::OriginalPort => return of_first_packet(rule, CT_DESTINATION_PORT),
        };
        let size = self.type_and_size(family).1;
        of_numbers(rule, "payload", &[register, header, offset, size]);
    }
}

impl Test {
    pub fn in_by(device_start: &str) -> Self {
        Self::InBy(DeviceStart::new(device_start))
    }

    pub fn out_by(device_start: &str) -> Self {
        Self::OutBy(DeviceStart::new(device_start))
    }

    pub(super) fn encode(self, rule: &mut Writer, family: Family) {
        const CT_STATE: u32 = 0;
        const CT_STATUS: u32 = 2;
        const STATUS_CONFIRMED: u32 = 1 << 3;
        const STATUS_DESTINATION_NAT: u32 = 1 << 5;
        const STATUS_ASSURED: u32 = 1 << 2;
        const TCP_FLAGS_OFFSET: u32 = 13;
        const SYN: u8 = 0x02;
        const SYN_AND_ACK: u8 = 0x12;
        let compare_flags = |rule: &mut Writer, operator, flags| {
            let place = (TRANSPORT_HEADER, TCP_FLAGS_OFFSET);
            compare_byte(rule, place, SYN_AND_ACK, operator, flags);
        };
        let mut compare_bits = |key, bits: u32, to_zero| {
            of_numbers(rule, "ct", &[REGISTER, key]);
            mask(rule, &bits.to_ne_bytes());
            compare(rule, to_zero, &[0; 4]);
        };
        match self {
            Self::State(bits) => compare_bits(CT_STATE, bits, DIFFERS),
            Self::Translated => compare_bits(CT_STATUS, STATUS_DESTINATION_NAT, DIFFERS),
            Self::Untranslated => compare_bits(CT_STATUS, STATUS_DESTINATION_NAT, EQUALS),
            Self::First => compare_bits(CT_STATUS, STATUS_CONFIRMED, EQUALS),
            Self::Assured => compare_bits(CT_STATUS, STATUS_ASSURED, DIFFERS),
            Self::Unbound => {}
            Self::Tcp => has_protocol(rule, family, TCP),
            Self::Udp => has_protocol(rule, family, UDP),
            Self::Opens => compare_flags(rule, EQUALS, SYN),
            Self::Continues => compare_flags(rule, DIFFERS, SYN),
            Self::NotSynAck => compare_flags(rule, DIFFERS, SYN_AND_ACK),
            Self::HopLimitNear(limit) => {
                const FIRST_BITS: u8 = 0xe0;
                let offset = if family == Family::Ip { 8 } else { 7 };
                compare_byte(rule, (NETWORK_HEADER, offset), FIRST_BITS, EQUALS, limit);
            }
            Self::Unmarked(bits) => {
                of_numbers(
                    rule,
                    "meta",
                    &[REGISTER, libc::NFT_META_MARK.cast_unsigned()],
                );
                mask(rule, &bits.to_ne_bytes());
                compare(rule, EQUALS, &[0; 4]);
            }
            Self::Before(moment) => {
                const META_NANOSECONDS: u32 = 30;
                const TO_NETWORK_ORDER: u32 = 1;
                const LESS: u32 = 2;
                let since = moment
                    .duration_since(SystemTime::UNIX_EPOCH)
                    .unwrap_or_default();
                of_numbers(rule, "meta", &[REGISTER, META_NANOSECONDS]);
                of_numbers(
                    rule,
                    "byteorder",
                    &[REGISTER, REGISTER, TO_NETWORK_ORDER, 8, 8],
                );
                compare(rule, LESS, &(since.as_nanos() as u64).to_be_bytes());
            }
            Self::InBy(start) => start.compare(rule, libc::NFT_META_IIFNAME),
            Self::OutBy(start) => start.compare(rule, libc::NFT_META_OIFNAME),
            // The rule ends where the packet has no socket whose owner could be read.
            Self::FromAProgram => {
                let owner = libc::NFT_META_SKUID.cast_unsigned();
                of_numbers(rule, "meta", &[REGISTER, owner]);
                compare(rule, DIFFERS, &u32::MAX.to_ne_bytes());
            }
            Self::FromElsewhere => {
                const ADDRESS_TYPE: u32 = 3;
                const OF_THE_SOURCE: u32 = 1;
                of_numbers(rule, "fib", &[REGISTER, ADDRESS_TYPE, OF_THE_SOURCE]);
                compare(rule, DIFFERS, &u32::from(libc::RTN_LOCAL).to_ne_bytes());
            }
            Self::In(set) => set.look_up(rule, family, Lookup::Present),
            Self::NotIn(set) => set.look_up(rule, family, Lookup::Absent),
        }
    }
}

impl Action {
    pub(super) fn is_nat(self) -> bool {
        matches!(
            self,
            Self::Masquerade | Self::KeepDestination | Self::DestinationFrom(_)
        )
    }

    pub(super) fn encode(self, rule: &mut Writer, family: Family) {
        const DESTINATION_NAT: u32 = 1;
        const CT_KEY: u16 = 2;
        const CT_SOURCE_REGISTER: u16 = 4;
        const KEY_ZONE: u32 = 17;
        match self {
            Self::Drop => verdict(rule, libc::NF_DROP),
            Self::Return => verdict(rule, libc::NFT_RETURN),
            Self::Count { set, .. } => {
                set.count(rule, family);
                verdict(rule, libc::NFT_RETURN);
            }
            Self::Masquerade => of_numbers(rule, "masq", &[]),
            Self::KeepDestination => {
                Field::DestinationAddress.load(rule, family, REGISTER);
                let family = family_number(family).into();
                of_numbers(rule, "nat", &[DESTINATION_NAT, family, REGISTER]);
            }
            Self::DestinationFrom(map) => {
                const PORT_REGISTER: u16 = 5;
                map.look_up(rule, family, Lookup::Value);
                let port = REGISTER + Field::DestinationAddress.type_and_size(family).1 / 4;
                expression(rule, "nat", |nat| {
                    numbers(
                        nat,
                        &[DESTINATION_NAT, family_number(family).into(), REGISTER],
                    );
                    nat.u32(PORT_REGISTER, port);
                });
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

pub(super) fn verdict(rule: &mut Writer, code: i32) {
    const VERDICT_REGISTER: u32 = 0;
    const DATA_VERDICT: u16 = 2;
    immediate(rule, VERDICT_REGISTER, |data| {
        data.nested(DATA_VERDICT, |it| numbers(it, &[code.cast_unsigned()]));
    });
}

fn has_protocol(rule: &mut Writer, family: Family, protocol: u8) {
    Field::Protocol.load(rule, family, REGISTER);
    compare(rule, EQUALS, &[protocol]);
}

/// As part of its 32-bit word, since the kernel masks only a whole word without a call.
fn compare_byte(rule: &mut Writer, (header, offset): (u32, u32), bits: u8, operator: u32, to: u8) {
    let within = offset % 4;
    let word = |byte: u8| (u32::from(byte) << (8 * within)).to_le_bytes();
    of_numbers(rule, "payload", &[REGISTER, header, offset - within, 4]);
    mask(rule, &word(bits));
    compare(rule, operator, &word(to & bits));
}

fn mask(rule: &mut Writer, bits: &[u8]) {
    const MASK: u16 = 4;
    const XOR: u16 = 5;
    expression(rule, "bitwise", |bitwise| {
        numbers(bitwise, &[REGISTER, REGISTER, bits.len() as u32]);
        value(bitwise, MASK, bits);
        value(bitwise, XOR, &vec![0; bits.len()]);
    });
}

fn compare(rule: &mut Writer, operator: u32, bytes: &[u8]) {
    const DATA: u16 = 3;
    expression(rule, "cmp", |comparison| {
        numbers(comparison, &[REGISTER, operator]);
        value(comparison, DATA, bytes);
    });
}

fn immediate(rule: &mut Writer, register: u32, fill: impl FnOnce(&mut Writer)) {
    const DATA: u16 = 2;
    expression(rule, "immediate", |immediate| {
        numbers(immediate, &[register]);
        immediate.nested(DATA, |data| fill(data));
    });
}

fn of_numbers(rule: &mut Writer, name: &str, all: &[u32]) {
    expression(rule, name, |data| numbers(data, all));
}

fn expression(rule: &mut Writer, name: &str, fill: impl FnOnce(&mut Writer)) {
    const NAME: u16 = 1;
    const DATA: u16 = 2;
    rule.nested(LIST_ITEM, |expression| {
        expression.string(NAME, name);
        expression.nested(DATA, |data| fill(data));
    });
}

pub(super) fn value(writer: &mut Writer, kind: u16, bytes: &[u8]) {
    writer.nested(kind, |data| data.bytes(DATA_VALUE, bytes));
}

/// The attributes from the first on.
pub(super) fn numbers(writer: &mut Writer, all: &[u32]) {
    (1..).zip(all).for_each(|(kind, it)| writer.u32(kind, *it));
}
