//! Routes that make one address local without putting it on a device.

use std::net::IpAddr;

use anyhow::{Context, Result};
use nix::libc;
use nix::sys::socket::SockProtocol;

use super::netlink::{ACK, Attributes, DUMP, Requests, Socket, Writer};
use super::{CREATE, error_code, family_from, family_number, ip_at, octets};
use crate::model::Family;

pub const LOOPBACK_DEVICE: u32 = 1;

/// Tells one program's routes from all others. A device's own address has metric 0, and wins.
#[derive(Clone, Copy)]
pub struct Mark {
    pub protocol: u8,
    pub metric: u32,
}

impl Mark {
    pub fn list(self) -> Result<Vec<IpAddr>> {
        let mut socket = Socket::open(SockProtocol::NetlinkRoute)?;
        socket.filter_dumps();
        let mut found = Vec::new();
        for family in Family::BOTH {
            let request =
                Requests::one(libc::RTM_GETROUTE, DUMP, &self.header(family, 0, 0), |_| {});
            let listed = socket.query(&request, |payload| {
                found.extend(self.decode(family, payload)?);
                Ok(())
            });
            // A namespace has no local table before its first address.
            if listed.as_ref().err().and_then(error_code) != Some(libc::ENOENT) {
                listed?;
            }
        }
        Ok(found)
    }

    /// New IPv4 connections to these addresses start from `source`, not from the address itself.
    pub fn add(self, addresses: &[IpAddr], device: u32, source: Option<IpAddr>) -> Result<()> {
        let encode = |requests: &mut Requests, address: &IpAddr| {
            self.encode(requests, libc::RTM_NEWROUTE, CREATE, *address, |route| {
                route.bytes(libc::RTA_OIF, &device.to_ne_bytes());
                if let Some(source) = source.filter(|_| address.is_ipv4()) {
                    route.bytes(libc::RTA_PREFSRC, &octets(source));
                }
            });
        };
        let mut socket = Socket::open(SockProtocol::NetlinkRoute)?;
        socket.delete_each(addresses, encode, libc::EEXIST, &mut |_| {})
    }

    pub fn delete(self, addresses: &[IpAddr]) -> Result<()> {
        let encode = |requests: &mut Requests, address: &IpAddr| {
            self.encode(requests, libc::RTM_DELROUTE, 0, *address, |_| {});
        };
        Socket::open(SockProtocol::NetlinkRoute)?.delete_each(
            addresses,
            encode,
            libc::ESRCH,
            &mut |_| {},
        )
    }

    fn encode(
        self,
        requests: &mut Requests,
        kind: u16,
        flags: u16,
        address: IpAddr,
        more: impl FnOnce(&mut Writer),
    ) {
        let bytes = octets(address);
        let prefix = bytes.len() as u8 * 8;
        let header = self.header(Family::of(address), prefix, libc::RT_SCOPE_HOST);
        requests.push(kind, flags, &header, |route| {
            route.bytes(libc::RTA_DST, &bytes);
            route.bytes(libc::RTA_PRIORITY, &self.metric.to_ne_bytes());
            more(route);
        });
    }

    fn header(self, family: Family, prefix: u8, scope: u8) -> [u8; 12] {
        let mut header = [0; 12];
        header[..2].copy_from_slice(&[family_number(family), prefix]);
        header[4..8].copy_from_slice(&[
            libc::RT_TABLE_LOCAL,
            self.protocol,
            scope,
            libc::RTN_LOCAL,
        ]);
        header
    }

    /// Old kernels ignore the filter, and one without IPv6 answers for every family.
    fn decode(self, wanted: Family, payload: &[u8]) -> Result<Option<IpAddr>> {
        let (&[family, _, _, _, table, protocol, _, kind, ..], route) = split(payload)?;
        let is_marked = family_from(family) == Some(wanted)
            && (table, protocol, kind) == (libc::RT_TABLE_LOCAL, self.protocol, libc::RTN_LOCAL)
            && route.array(libc::RTA_PRIORITY) == Some(self.metric.to_ne_bytes());
        let address = route.get(libc::RTA_DST).filter(|_| is_marked);
        Ok(address.and_then(|bytes| ip_at(wanted, bytes)))
    }
}

/// The address that a connection to `destination` would start from. `None` where no route leads there.
pub fn source_towards(destination: IpAddr) -> Result<Option<IpAddr>> {
    const NO_ROUTE: [i32; 4] = [
        libc::ENETUNREACH,
        libc::EHOSTUNREACH,
        libc::EACCES,
        libc::EINVAL,
    ];
    let (family, bytes) = (Family::of(destination), octets(destination));
    let mut header = [0; 12];
    header[..2].copy_from_slice(&[family_number(family), bytes.len() as u8 * 8]);
    let request = Requests::one(libc::RTM_GETROUTE, ACK, &header, |route| {
        route.bytes(libc::RTA_DST, &bytes)
    });
    let mut source = None;
    let asked = Socket::open(SockProtocol::NetlinkRoute)?.query(&request, |payload| {
        let preferred = split(payload)?.1.get(libc::RTA_PREFSRC);
        source = preferred.and_then(|bytes| ip_at(family, bytes));
        Ok(())
    });
    match asked {
        Err(error) if !error_code(&error).is_some_and(|code| NO_ROUTE.contains(&code)) => {
            Err(error)
        }
        _ => Ok(source),
    }
}

fn split(payload: &[u8]) -> Result<(&[u8; 12], Attributes<'_>)> {
    let (header, attributes) = payload
        .split_first_chunk()
        .context("a route message is cut short")?;
    Ok((header, Attributes::parse(attributes)?))
}
