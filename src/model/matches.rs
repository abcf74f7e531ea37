//! What a firewall rule asks of a packet.

use std::net::IpAddr;

use ipnet::IpNet;

/// A rule matches if all its tests pass.
#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    Within(Field, Values),
    /// The word, masked, has one of the values.
    Bits(Word, u32, Values),
    /// Such as an ipset or a rate limit.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Source,
    Destination,
    Protocol,
    /// The destination's.
    Port,
    InDevice,
    OutDevice,
}

impl Field {
    pub const ALL: [Self; 6] = [
        Self::Source,
        Self::Destination,
        Self::Protocol,
        Self::Port,
        Self::InDevice,
        Self::OutDevice,
    ];
}

/// Each holds the kernel's own numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Word {
    /// Of conntrack, as iptables has it: with a bit for DNAT.
    State,
    Mark,
    TcpFlags,
    SourceType,
    DestinationType,
}

pub mod state {
    pub const ESTABLISHED: u32 = 2;
    pub const NEW: u32 = 8;
    pub const DNAT: u32 = 128;
}

impl Test {
    pub fn any_bit(word: Word, mask: u32) -> Self {
        Self::Bits(word, mask, Values::one(0u8).complement())
    }

    pub fn negated_if(self, negated: bool) -> Self {
        match self {
            Self::Within(field, values) if negated => Self::Within(field, values.complement()),
            Self::Bits(word, mask, values) if negated => {
                Self::Bits(word, mask, values.complement())
            }
            same => same,
        }
    }
}

/// A set of numbers, as sorted ranges that do not touch. Addresses and device names are numbers
/// too, so that a CIDR range and a name with a wildcard are each one range.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Values(Vec<(u128, u128)>);

impl Values {
    pub fn all() -> Self {
        Self(vec![(0, u128::MAX)])
    }

    pub fn one(value: impl Into<u128>) -> Self {
        let value = value.into();
        Self(vec![(value, value)])
    }

    pub fn between(first: impl Into<u128>, last: impl Into<u128>) -> Self {
        match (first.into(), last.into()) {
            (first, last) if first <= last => Self(vec![(first, last)]),
            _ => Self::default(),
        }
    }

    pub fn number_of(address: IpAddr) -> u128 {
        match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        }
    }

    pub fn of_net(net: IpNet) -> Self {
        Self::between(
            Self::number_of(net.network()),
            Self::number_of(net.broadcast()),
        )
    }

    pub fn of_device(name: &[u8]) -> Self {
        Self::of_compared_name(&[name, &[0]].concat())
    }

    /// As netfilter compares devices' names: a whole one with its final zero, or else a prefix.
    pub fn of_compared_name(bytes: &[u8]) -> Self {
        let name = bytes.split(|it| *it == 0).next().unwrap_or_default();
        let padded = |filler| std::array::from_fn(|at| *name.get(at).unwrap_or(&filler));
        let last = padded(if name == bytes { u8::MAX } else { 0 });
        Self::between(u128::from_be_bytes(padded(0)), u128::from_be_bytes(last))
    }

    pub fn ranges(&self) -> &[(u128, u128)] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn single(&self) -> Option<u128> {
        match self.0[..] {
            [(first, last)] if first == last => Some(first),
            _ => None,
        }
    }

    pub fn contains(&self, value: impl Into<u128>) -> bool {
        let value = value.into();
        let at = self.0.partition_point(|(_, last)| *last < value);
        self.0.get(at).is_some_and(|(first, _)| *first <= value)
    }

    pub fn complement(&self) -> Self {
        let (mut gaps, mut next) = (Vec::new(), Some(0));
        for &(first, last) in &self.0 {
            gaps.extend(next.filter(|it| *it < first).map(|it| (it, first - 1)));
            next = last.checked_add(1);
        }
        gaps.extend(next.map(|it| (it, u128::MAX)));
        Self(gaps)
    }

    pub fn and(&self, other: &Self) -> Self {
        let (few, many) = match self.0.len() <= other.0.len() {
            true => (&self.0, &other.0),
            false => (&other.0, &self.0),
        };
        let overlaps = |&(first, last): &(u128, u128)| {
            let later = &many[many.partition_point(|range| range.1 < first)..];
            let touching = later.iter().take_while(move |range| range.0 <= last);
            touching.map(move |range| (range.0.max(first), range.1.min(last)))
        };
        Self(few.iter().flat_map(overlaps).collect())
    }

    pub fn without(&self, other: &Self) -> Self {
        self.and(&other.complement())
    }
}

impl FromIterator<(u128, u128)> for Values {
    fn from_iter<I: IntoIterator<Item = (u128, u128)>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|it| it.0 <= it.1).collect();
        ranges.sort_unstable();
        ranges.dedup_by(|next, earlier| {
            let touches = next.0 <= earlier.1.saturating_add(1);
            if touches {
                earlier.1 = earlier.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }
}

/// The union.
impl FromIterator<Values> for Values {
    fn from_iter<I: IntoIterator<Item = Values>>(sets: I) -> Self {
        let mut sets = sets.into_iter();
        match (sets.next().unwrap_or_default(), sets.next()) {
            // Nearly every rule compares with one value, and a node has very many rules.
            (only, None) => only,
            (first, Some(second)) => [first, second]
                .into_iter()
                .chain(sets)
                .flat_map(|set| set.0)
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Values;

    #[test]
    fn the_operations_agree_with_those_on_single_numbers() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut ranges = || [(); 4].map(|()| (random.u128(..30), random.u128(..30)));
            let (left, right) = (ranges(), ranges());
            let (one, other) = (Values::from_iter(left), Values::from_iter(right));
            assert_eq!(one.complement().complement(), one);
            for number in (0..32).chain([u128::MAX]) {
                let [in_one, in_other] = [left, right]
                    .map(|all| all.iter().any(|span| (span.0..=span.1).contains(&number)));
                assert_eq!(one.and(&other).contains(number), in_one && in_other);
                assert_eq!(one.without(&other).contains(number), in_one && !in_other);
                assert_eq!(one.complement().contains(number), !in_one);
            }
        }
    }
}
