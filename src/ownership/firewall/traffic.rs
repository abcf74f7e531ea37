//! A kind of packets, how a rule divides it, and a part of it in words.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::rc::Rc;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use crate::ansible::sample;
use crate::model::{Family, Field, Portal, SCTP, TCP, Test, UDP, Values, Word, state};

/// Every packet whose fields each have one of these values.
#[derive(Clone, Debug)]
pub struct Traffic {
    pub family: Family,
    fields: [Rc<Values>; Field::ALL.len()],
    pub state: u32,
    /// The one bit of the packet mark that is known, and whether it is set.
    pub mark: (u32, bool),
    pub is_for_node: bool,
}

pub enum Match {
    None,
    /// As far as the tests can be judged, some of it matches.
    Perhaps,
    /// The part that matches, and the rest.
    Some(Traffic, Vec<Traffic>),
}

impl Traffic {
    /// The first packets of TCP and UDP connections, from another host or a pod.
    pub fn forwarded(family: Family) -> Self {
        let special: &[&str] = match family {
            Family::Ip => &["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"],
            Family::Ip6 => &["::/8", "fe80::/9", "ff00::/8"],
        };
        let special = special.iter().flat_map(|it| it.parse().map(Values::of_net));
        let every = match family {
            Family::Ip => Values::between(0u8, u32::MAX),
            Family::Ip6 => Values::all(),
        };
        let addresses = every.without(&special.collect());
        let devices = Values::of_device(b"lo").complement();
        let fields = [
            addresses.clone(),
            addresses,
            [TCP, UDP].map(Values::one).into_iter().collect(),
            Values::between(1u8, u16::MAX),
            devices.clone(),
            devices,
        ];
        Self {
            family,
            fields: fields.map(Rc::new),
            state: state::NEW,
            mark: (0, false),
            is_for_node: false,
        }
    }

    /// The same, addressed to the node.
    pub fn for_node(family: Family) -> Self {
        let mut traffic = Self::forwarded(family).with(Field::OutDevice, Values::one(0u8));
        traffic.is_for_node = true;
        traffic
    }

    /// To the node, at these addresses, protocols and ports in any combination.
    pub fn to_portals(family: Family, portals: &[Portal]) -> Self {
        let each =
            |value: fn(&Portal) -> u128| portals.iter().map(value).map(Values::one).collect();
        Self::for_node(family)
            .with(Field::Destination, each(|it| Values::number_of(it.address)))
            .with(Field::Protocol, each(|it| it.protocol.into()))
            .with(Field::Port, each(|it| it.port.into()))
    }

    pub fn get(&self, field: Field) -> &Values {
        &self.fields[field as usize]
    }

    pub fn with(mut self, field: Field, values: Values) -> Self {
        self.fields[field as usize] = Rc::new(values);
        self
    }

    /// Unchanged where none of the values fits, as when they are not known.
    pub fn narrowed(self, field: Field, values: &Values) -> Self {
        match self.get(field).and(values) {
            common if common.is_empty() => self,
            common => self.with(field, common),
        }
    }

    /// The later packets of these connections, in both directions.
    pub fn established(&self) -> [Self; 2] {
        let onward = Self {
            state: self.state & !state::NEW | state::ESTABLISHED,
            mark: (self.mark.0, false),
            ..self.clone()
        };
        let mut replies = onward
            .clone()
            .with(Field::Port, Values::between(32768u16, 60999u16));
        replies
            .fields
            .swap(Field::Source as usize, Field::Destination as usize);
        replies
            .fields
            .swap(Field::InDevice as usize, Field::OutDevice as usize);
        [onward, replies]
    }

    pub fn reaches(&self, portal: &Portal) -> bool {
        self.get(Field::Port).contains(portal.port)
            && self.get(Field::Protocol).contains(portal.protocol)
            && self
                .get(Field::Destination)
                .contains(Values::number_of(portal.address))
    }

    /// `work` grows with the time and memory that it took.
    pub fn split(&self, tests: &[Test], work: &mut usize) -> Match {
        let (mut matching, mut is_known, mut cuts) = (self.clone(), true, Vec::new());
        for test in tests {
            *work += 1;
            match test {
                Test::Within(field, values) => {
                    let common = matching.get(*field).and(values);
                    *work += common.ranges().len();
                    if common.is_empty() {
                        return Match::None;
                    } else if common != *matching.get(*field) {
                        cuts.push((matching.clone(), *field, values));
                        matching = matching.with(*field, common);
                    }
                }
                Test::Bits(word, mask, values) => match self.word(*word, *mask) {
                    Some(bits) if values.contains(bits & mask) => {}
                    Some(_) => return Match::None,
                    None => is_known = false,
                },
                Test::Unknown => is_known = false,
            }
        }
        if !is_known {
            return Match::Perhaps;
        }
        let rest = cuts.into_iter().map(|(whole, field, values)| {
            let others = whole.get(field).without(values);
            *work += others.ranges().len();
            whole.with(field, others)
        });
        Match::Some(matching, rest.collect())
    }

    fn word(&self, word: Word, mask: u32) -> Option<u32> {
        const SYN: u32 = 2;
        const ACK: u32 = 16;
        const UNICAST: u32 = 1;
        const LOCAL: u32 = 2;
        let (bit, is_set) = self.mark;
        match word {
            Word::State => Some(self.state),
            Word::Mark => (mask & bit != 0).then_some(if is_set { bit } else { 0 }),
            Word::TcpFlags => Some(if self.state & state::NEW != 0 {
                SYN
            } else {
                ACK
            }),
            Word::DestinationType if self.is_for_node => Some(LOCAL),
            Word::SourceType | Word::DestinationType => Some(UNICAST),
        }
    }

    /// How `parts` differ from the whole in these fields: "not from 10.0.0.0/8 and to port 80".
    /// `None` where one of them does not.
    pub fn describe<'a>(
        &self,
        parts: impl IntoIterator<Item = &'a Self>,
        fields: &[Field],
    ) -> Option<String> {
        const MOST_PARTS: usize = 3;
        let mut phrases = Vec::new();
        for part in parts {
            let words = fields.iter().filter_map(|it| self.difference(part, *it));
            let phrase = words.collect::<Vec<_>>().join(" and ");
            if phrase.is_empty() {
                return None;
            } else if phrases.len() <= MOST_PARTS && !phrases.contains(&phrase) {
                phrases.push(phrase);
            }
        }
        if let Some(surplus) = phrases.get_mut(MOST_PARTS) {
            *surplus = "in other parts".into();
        }
        Some(phrases.join(", or "))
    }

    fn difference(&self, part: &Self, field: Field) -> Option<String> {
        let (kept, lost) = (part.get(field), self.get(field).without(part.get(field)));
        let size = |values: &Values| {
            let sizes = values.ranges().iter().map(|(first, last)| last - first);
            sizes.fold(0, u128::saturating_add)
        };
        let (not, shown) = match size(&lost) < size(kept) {
            _ if lost.is_empty() => return None,
            true => ("not ", &lost),
            false => ("", kept),
        };
        let preposition = ["from", "to", "over", "to port", "in by", "out by"][field as usize];
        let names = self.names(field, shown);
        Some(format!("{not}{preposition} {}", sample(names, 4, ", ")))
    }

    /// One for each range.
    pub fn names(&self, field: Field, values: &Values) -> Vec<String> {
        Vec::from_iter(values.ranges().iter().map(|it| self.name(field, *it)))
    }

    fn name(&self, field: Field, (first, last): (u128, u128)) -> String {
        match field {
            Field::Source | Field::Destination => {
                let mut nets: IpSubnets = match self.family {
                    Family::Ip => {
                        let [first, last] = [first, last].map(|it| Ipv4Addr::from(it as u32));
                        Ipv4Subnets::new(first, last, 0).into()
                    }
                    Family::Ip6 => Ipv6Subnets::new(Ipv6Addr::from(first), last.into(), 0).into(),
                };
                match (nets.next(), nets.last()) {
                    (Some(net), Some(end)) => format!("{}-{}", net.addr(), end.broadcast()),
                    (Some(net), None) if first == last => net.addr().to_string(),
                    (net, _) => net.as_ref().map(IpNet::to_string).unwrap_or_default(),
                }
            }
            Field::InDevice | Field::OutDevice => {
                let name = String::from_utf8_lossy(&first.to_be_bytes()).into_owned();
                let name = name.split('\0').next().unwrap_or_default();
                format!("{name}{}", if first == last { "" } else { "+" })
            }
            Field::Protocol if first == TCP.into() => "TCP".into(),
            Field::Protocol if first == UDP.into() => "UDP".into(),
            Field::Protocol if first == SCTP.into() => "SCTP".into(),
            _ if first == last => first.to_string(),
            _ => format!("{first}-{last}"),
        }
    }
}
