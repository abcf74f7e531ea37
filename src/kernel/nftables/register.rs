//! What an expression loads from a packet, and the test that comparing it amounts to.

use crate::kernel::netlink::Attributes;
use crate::kernel::{address, family_number};
use crate::model::{Family, Field, Test, Values, Word, state};

#[derive(Clone, Copy)]
pub enum Register {
    /// With the field's size in bytes, and how many of its last bits are masked away.
    Field(Field, u32, u32),
    DeviceName(Field),
    DeviceIndex(Field),
    /// With its mask.
    Word(Word, u32),
    ConntrackStatus(u32),
    /// The same for every packet of the family.
    Constant(u8),
    Unknown,
}

/// Keys from the first to the last, each read as a big-endian number of `size` bytes.
#[derive(Clone, Copy)]
pub struct Span {
    pub first: u128,
    pub last: u128,
    pub size: u32,
}

impl Span {
    pub fn of_key(key: &[u8]) -> Option<Self> {
        let number = key.iter().fold(0, |sum, byte| sum << 8 | u128::from(*byte));
        (1..=16).contains(&key.len()).then_some(Self {
            first: number,
            last: number,
            size: key.len() as u32,
        })
    }

    pub fn largest_key(self) -> u128 {
        ones(8 * self.size)
    }

    fn host_word(self) -> Option<u32> {
        let word = u32::try_from(self.first).ok()?;
        (self.first == self.last).then_some(if self.size == 4 {
            u32::from_be(word)
        } else {
            word
        })
    }
}

impl Register {
    /// `None` for an expression that loads nothing.
    pub fn loaded_by(expression: &[u8], data: &Attributes, family: Family) -> Option<Self> {
        const KEY: u16 = 2;
        // A payload's offset, or a route lookup's flags.
        const DETAIL: u16 = 3;
        const IPTABLES_ONLY_STATES: u32 = state::DNAT;
        let whole = |field, size| Self::Field(field, size, 0);
        let is_ip = family == Family::Ip;
        Some(match (expression, data.u32(KEY)?, data.u32(DETAIL)) {
            (b"meta", 3, _) => Self::Word(Word::Mark, u32::MAX),
            (b"meta", 4, _) => Self::DeviceIndex(Field::InDevice),
            (b"meta", 5, _) => Self::DeviceIndex(Field::OutDevice),
            (b"meta", 6, _) => Self::DeviceName(Field::InDevice),
            (b"meta", 7, _) => Self::DeviceName(Field::OutDevice),
            (b"meta", 15, _) => Self::Constant(family_number(family)),
            (b"meta", 16, _) => whole(Field::Protocol, 1),
            (b"ct", 0, _) => Self::Word(Word::State, !IPTABLES_ONLY_STATES),
            (b"ct", 2, _) => Self::ConntrackStatus(u32::MAX),
            (b"fib", 3, Some(1)) => Self::Word(Word::SourceType, u32::MAX),
            (b"fib", 3, Some(2)) => Self::Word(Word::DestinationType, u32::MAX),
            (b"payload", 1, Some(9)) if is_ip => whole(Field::Protocol, 1),
            (b"payload", 1, Some(12)) if is_ip => whole(Field::Source, 4),
            (b"payload", 1, Some(16)) if is_ip => whole(Field::Destination, 4),
            (b"payload", 1, Some(6)) if !is_ip => whole(Field::Protocol, 1),
            (b"payload", 1, Some(8)) if !is_ip => whole(Field::Source, 16),
            (b"payload", 1, Some(24)) if !is_ip => whole(Field::Destination, 16),
            (b"payload", 2, Some(2)) => whole(Field::Port, 2),
            (b"payload", 2, Some(13)) => Self::Word(Word::TcpFlags, u32::MAX),
            (b"meta" | b"ct" | b"fib" | b"payload", ..) => Self::Unknown,
            _ => return None,
        })
    }

    pub fn masked(self, mask: Span) -> Option<Self> {
        let dropped = mask.largest_key() & !mask.first;
        match self {
            Self::Field(field, size, 0) if dropped == ones(dropped.count_ones()) => {
                Some(Self::Field(field, size, dropped.count_ones()))
            }
            Self::Word(word, earlier) => Some(Self::Word(word, earlier & mask.host_word()?)),
            Self::ConntrackStatus(_) => Some(Self::ConntrackStatus(mask.host_word()?)),
            _ => None,
        }
    }

    /// That it holds a key from one of the spans.
    pub fn test(self, spans: impl IntoIterator<Item = Span>) -> Test {
        const STATUS_DNAT: u32 = 32;
        let values = spans.into_iter().map(|span| self.values(span));
        let Some(values) = values.collect::<Option<Values>>() else {
            return Test::Unknown;
        };
        match self {
            Self::Field(field, ..) | Self::DeviceName(field) | Self::DeviceIndex(field) => {
                Test::Within(field, values)
            }
            Self::Word(word, mask) => Test::Bits(word, mask, values),
            Self::ConntrackStatus(STATUS_DNAT) => {
                Test::any_bit(Word::State, state::DNAT).negated_if(values.contains(0u8))
            }
            Self::Constant(value) => {
                Test::Within(Field::Protocol, Values::all()).negated_if(!values.contains(value))
            }
            Self::ConntrackStatus(_) | Self::Unknown => Test::Unknown,
        }
    }

    /// A key that is shorter than the field is compared with the field's first bytes.
    fn values(self, span: Span) -> Option<Values> {
        let widened = |size: u32, masked| {
            let missing = 8 * size.checked_sub(span.size)?;
            let last = (span.last | ones(masked)) << missing | ones(missing);
            Some(Values::between(span.first << missing, last))
        };
        match self {
            Self::Field(_, size, masked) => widened(size, masked),
            Self::DeviceName(_) if span.first == span.last => {
                let key = &span.first.to_be_bytes()[16 - span.size as usize..];
                Some(Values::of_compared_name(key))
            }
            Self::DeviceName(_) => widened(16, 0),
            Self::DeviceIndex(_) => {
                let name = address::device_name(span.host_word()?);
                Some(name.map_or(Values::default(), |it| Values::of_device(&it)))
            }
            _ => span.host_word().map(Values::one),
        }
    }
}

fn ones(bits: u32) -> u128 {
    u128::MAX.checked_shr(128 - bits).unwrap_or(0)
}
