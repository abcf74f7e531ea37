//! ipsets: listing them, reading their members, destroying one. Never flushing.

use anyhow::{Result, bail};
use netlink_packet_core::{NLA_F_NET_BYTEORDER, NLM_F_EXCL};
use nix::libc;

use super::netlink::{ACK, Attributes, DUMP, Requests, Socket, Writer, items, netfilter_header};
use super::{Busy, SetNames, c_bytes, c_string, error_code, family_from, ip_at, sockopt};
use crate::model::{Family, IpSet, Member, Portal};

const DESTROY: u16 = 6 << 8 | 3;
const LIST: u16 = 6 << 8 | 7;
/// The oldest version, which every kernel speaks.
const VERSION: u8 = 6;
const PROTOCOL: u16 = 1;
const SET_NAME: u16 = 2;
const TYPE_NAME: u16 = 3;
const FAMILY: u16 = 5;
const FLAGS: u16 = 6;
const HEADERS_ONLY: u32 = 1 << 2;
const HEADER: u16 = 7;
const MEMBERS: u16 = 8;
const HEADER_REFERENCES: u16 = 25;
const MEMBER_ADDRESS: u16 = 1;
const MEMBER_PORT: u16 = 4;
const MEMBER_PROTOCOL: u16 = 7;
const MEMBER_NAME: u16 = 18;
const ERROR_BUSY: i32 = 4100;

/// Every set, with its members where `wants_members` says so.
pub fn list(wants_members: impl Fn(&IpSet) -> bool) -> Result<Vec<IpSet>> {
    let listed = Socket::ask_subsystem("ip_set", |mut socket| {
        let mut sets = Vec::new();
        let headers = request(LIST, DUMP, |writer| {
            writer.bytes(FLAGS | NLA_F_NET_BYTEORDER, &HEADERS_ONLY.to_be_bytes())
        });
        socket.query(&headers, |payload| {
            sets.push(decode_header(payload)?);
            Ok(())
        })?;
        Ok((socket, sets))
    })?;
    let Some((mut socket, mut sets)) = listed else {
        return Ok(Vec::new());
    };
    for set in sets.iter_mut().filter(|set| wants_members(set)) {
        let members = request(LIST, DUMP, |it| it.string(SET_NAME, &set.name));
        match socket.query(&members, |payload| {
            decode_members(payload, &mut set.members)
        }) {
            Err(error) if error_code(&error) == Some(libc::ENOENT) => {}
            other => other?,
        }
    }
    Ok(sets)
}

/// The indexes by which rules know these sets, asked the way that iptables asks.
pub fn indexes<'a>(names: impl Iterator<Item = &'a str>) -> Result<SetNames> {
    const SO_IP_SET: i32 = 83;
    const GET_BY_NAME: u32 = 6;
    const NO_SUCH_SET: u16 = u16::MAX;
    let socket = sockopt::open(Family::Ip)?;
    let mut found = SetNames::new();
    for name in names {
        let mut question = [GET_BY_NAME, VERSION.into()].map(u32::to_ne_bytes).concat();
        question.extend_from_slice(name.as_bytes());
        question.resize(40, 0);
        sockopt::get(&socket, libc::SOL_IP, SO_IP_SET, &mut question)?;
        found.insert(
            u16::from_ne_bytes([question[8], question[9]]),
            name.to_owned(),
        );
    }
    found.remove(&NO_SUCH_SET);
    Ok(found)
}

/// False if it was gone already. `Busy` while a rule, a list set or a listing holds it.
pub fn destroy(socket: &mut Socket, name: &str) -> Result<bool> {
    match socket.query(&destroy_request(name), |_| Ok(())) {
        Err(error) if error_code(&error) == Some(libc::ENOENT) => Ok(false),
        Err(error) if error_code(&error) == Some(ERROR_BUSY) => {
            bail!(Busy("the kernel says that it is still in use".into()))
        }
        other => other.map(|()| true),
    }
}

fn destroy_request(name: &str) -> Requests {
    // Without this flag the kernel also reports success for a set that is not there.
    request(DESTROY, ACK | NLM_F_EXCL, |it| it.string(SET_NAME, name))
}

fn request(kind: u16, flags: u16, fill: impl FnOnce(&mut Writer)) -> Requests {
    Requests::one(
        kind,
        flags,
        &netfilter_header(Some(Family::Ip)),
        |request| {
            request.bytes(PROTOCOL, &[VERSION]);
            fill(request);
        },
    )
}

pub fn decode_header(payload: &[u8]) -> Result<IpSet> {
    let set = Attributes::of_message(payload)?;
    Ok(IpSet {
        name: set.string(SET_NAME)?,
        family: set.u8(FAMILY).and_then(family_from),
        is_list: set.get(TYPE_NAME).map(c_bytes) == Some(b"list:set"),
        references: set.nested(HEADER)?.u32(HEADER_REFERENCES).unwrap_or(0) as usize,
        members: Vec::new(),
    })
}

pub fn decode_members(payload: &[u8], members: &mut Vec<Member>) -> Result<()> {
    for member in items(Attributes::of_message(payload)?.get(MEMBERS))? {
        let member = Attributes::parse(member)?;
        let address = member.nested(MEMBER_ADDRESS)?;
        let address = (1..)
            .zip(Family::BOTH)
            .find_map(|(kind, family)| ip_at(family, address.get(kind)?));
        members.extend(
            match (address, member.u8(MEMBER_PROTOCOL), member.u16(MEMBER_PORT)) {
                (Some(address), Some(protocol), Some(port)) => Some(Member::Portal(Portal {
                    address,
                    protocol,
                    port,
                })),
                (None, _, Some(port)) => Some(Member::Port(port)),
                _ => member
                    .get(MEMBER_NAME)
                    .map(|name| Member::Set(c_string(name))),
            },
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_destroy_always_carries_a_name() {
        assert_eq!(
            super::destroy_request("A").first().1.get(2),
            Some(&b"A\0"[..])
        );
        assert_eq!(
            super::destroy_request("").first().1.get(2),
            Some(&b"\0"[..])
        );
    }
}
