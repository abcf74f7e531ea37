//! xtables matches and targets. Both backends carry the same C structures.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::{bytes_at, c_string, ip_at};
use crate::model::{Family, Field, Rule, Target, Test, Values, Word};

/// Rules refer to an ipset by its index. Sets that are not in here go unnoticed.
pub type SetNames = BTreeMap<u16, String>;

pub fn read_match(rule: &mut Rule, family: Family, name: &[u8], data: &[u8], sets: &SetNames) {
    match name {
        b"comment" => rule.comment = c_string(data),
        b"conntrack" | b"state" => rule.matches_conntrack = true,
        b"nfacct" => rule.counters.push(c_string(data)),
        b"set" => note_sets(rule, data, &[0], sets),
        _ => {}
    }
    if read_tests(&mut rule.tests, family, name, Data(data)).is_none() {
        rule.tests.push(Test::Unknown);
    }
}

pub fn read_target(
    rule: &mut Rule,
    family: Family,
    name: &[u8],
    revision: u32,
    data: &[u8],
    sets: &SetNames,
) {
    match (name, revision) {
        (b"REJECT", _) => rule.target = Target::Refuse,
        (b"DNAT", _) => {
            let (address, port) = if revision == 0 { (8, 16) } else { (4, 36) };
            rule.translates = true;
            rule.endpoint = endpoint(family, data.get(address..), data.get(port..));
        }
        (b"REDIRECT" | b"NETMAP", _) => rule.translates = true,
        (b"SNAT" | b"MASQUERADE", _) => rule.translates_source = true,
        // The sets to add to, to delete from, and to map through.
        (b"SET", 0) => note_sets(rule, data, &[0, 32], sets),
        (b"SET", 1 | 2) => note_sets(rule, data, &[0, 4], sets),
        (b"SET", _) => note_sets(rule, data, &[0, 4, 8], sets),
        _ => {}
    }
}

/// From the bytes that start with its address, and those that start with its port.
pub fn endpoint(
    family: Family,
    address: Option<&[u8]>,
    port: Option<&[u8]>,
) -> Option<Box<SocketAddr>> {
    let port = u16::from_be_bytes(bytes_at(port?, 0)?);
    Some(Box::new(SocketAddr::new(ip_at(family, address?)?, port))).filter(|_| port != 0)
}

fn note_sets(rule: &mut Rule, data: &[u8], offsets: &[usize], sets: &SetNames) {
    let name_at = |offset: &usize| sets.get(&Data(data).u16(*offset)?).cloned();
    rule.sets.extend(offsets.iter().filter_map(name_at));
}

/// `None` where the match asks for more than the tests say. The offsets are those of the kernel's
/// `xt_NAME.h`, in the revisions that iptables has chosen since 2010.
fn read_tests(tests: &mut Vec<Test>, family: Family, name: &[u8], data: Data) -> Option<()> {
    let ports = |offset| Some(Values::between(data.u16(offset)?, data.u16(offset + 2)?));
    let mut add = |test: Test, negated| tests.push(test.negated_if(negated));
    let is_all = match name {
        b"comment" | b"nfacct" => true,
        b"tcp" => {
            let [option, mask, flags, inverted] = bytes_at(data.0, 8)?;
            add(Test::Within(Field::Port, ports(4)?), inverted & 2 != 0);
            if mask != 0 {
                let flags = Test::Bits(Word::TcpFlags, mask.into(), Values::one(flags));
                add(flags, inverted & 4 != 0);
            }
            option == 0 && ports(0)? == Values::between(0u8, u16::MAX)
        }
        b"udp" => {
            add(Test::Within(Field::Port, ports(4)?), data.u8(8)? & 2 != 0);
            ports(0)? == Values::between(0u8, u16::MAX)
        }
        b"sctp" => {
            let (given, inverted) = (data.u32(284)?, data.u32(288)?);
            if given & 2 != 0 {
                add(Test::Within(Field::Port, ports(0)?), inverted & 2 != 0);
            }
            given & !2 == 0
        }
        b"multiport" if data.u8(0)? == 1 => {
            let (mut listed, mut at) = (Vec::new(), 0);
            while at < usize::from(data.u8(1)?) {
                let last = at + usize::from(data.u8(32 + at)? != 0);
                let (first_port, last_port) = (data.u16(2 + 2 * at)?, data.u16(2 + 2 * last)?);
                listed.push(Values::between(first_port, last_port));
                at = last + 1;
            }
            let listed = Test::Within(Field::Port, Values::from_iter(listed));
            add(listed, data.u8(47)? != 0);
            true
        }
        b"state" => {
            tests.push(Test::any_bit(Word::State, data.u32(0)?));
            true
        }
        b"conntrack" => {
            const STATE: u16 = 1;
            const SPELLED_AS_STATE: u16 = 1 << 13;
            let (given, inverted) = (data.u16(146)?, data.u16(148)?);
            if given & STATE != 0 {
                let states = Test::any_bit(Word::State, data.u8(150)?.into());
                add(states, inverted & STATE != 0);
            }
            given & !(STATE | SPELLED_AS_STATE) == 0
        }
        b"mark" => {
            let mark = Test::Bits(Word::Mark, data.u32(4)?, Values::one(data.u32(0)?));
            add(mark, data.u8(8)? != 0);
            true
        }
        b"addrtype" => {
            let flags = data.u32(4)?;
            for (side, word) in [Word::SourceType, Word::DestinationType].iter().enumerate() {
                let wanted = data.u16(2 * side)?;
                let types = (0..16u8).filter(|kind| wanted >> kind & 1 == 1);
                if wanted != 0 {
                    let types = Test::Bits(*word, u32::MAX, types.map(Values::one).collect());
                    add(types, flags >> side & 1 == 1);
                }
            }
            flags < 4
        }
        b"iprange" => {
            let flags = data.u8(64)?;
            for (side, field) in [Field::Source, Field::Destination].iter().enumerate() {
                let address = |at| ip_at(family, &data.0[32 * side + at..]).map(Values::number_of);
                if flags >> side & 1 == 1 {
                    let range = Test::Within(*field, Values::between(address(0)?, address(16)?));
                    add(range, flags >> (4 + side) & 1 == 1);
                }
            }
            true
        }
        _ => false,
    };
    is_all.then_some(())
}

#[derive(Clone, Copy)]
struct Data<'a>(&'a [u8]);

impl Data<'_> {
    fn u8(self, offset: usize) -> Option<u8> {
        self.0.get(offset).copied()
    }

    fn u16(self, offset: usize) -> Option<u16> {
        bytes_at(self.0, offset).map(u16::from_ne_bytes)
    }

    fn u32(self, offset: usize) -> Option<u32> {
        bytes_at(self.0, offset).map(u32::from_ne_bytes)
    }
}
