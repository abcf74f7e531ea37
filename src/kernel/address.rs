//! Listing addresses, and naming their devices. The rtnetlink crate would not notice an interrupted dump.

use std::fs;

use anyhow::{Context, Result};
use ipnet::IpNet;
use nix::libc;
use nix::net::if_::if_indextoname;
use nix::sys::socket::SockProtocol;

use super::netlink::{Attributes, DUMP, Requests, Socket};
use super::{family_from, ip_at, unless_missing};
use crate::model::{Address, Values};

pub fn list() -> Result<Vec<Address>> {
    let mut addresses = Vec::new();
    let request = Requests::one(libc::RTM_GETADDR, DUMP, &[0; 8], |_| {});
    Socket::open(SockProtocol::NetlinkRoute)?.query(&request, |payload| {
        addresses.extend(decode(payload)?);
        Ok(())
    })?;
    Ok(addresses)
}

pub fn device_name(index: u32) -> Option<Vec<u8>> {
    let name = if_indextoname(index).ok()?.into_bytes();
    (!name.is_empty()).then_some(name)
}

/// The names of the devices that a default route leaves by.
pub fn uplinks() -> Result<Values> {
    let mut names = Vec::new();
    // The columns of the device, and of the mask or the prefix's length.
    for (path, device, mask) in [
        ("/proc/thread-self/net/route", 0, 7),
        ("/proc/thread-self/net/ipv6_route", 9, 1),
    ] {
        let table = unless_missing(fs::read(path))?.unwrap_or_default();
        for row in String::from_utf8_lossy(&table).lines() {
            let columns: Vec<_> = row.split_whitespace().collect();
            if let (Some(name), Some(&("00000000" | "00"))) =
                (columns.get(device), columns.get(mask))
                && !["lo", "*"].contains(name)
            {
                names.push(Values::of_device(name.as_bytes()));
            }
        }
    }
    Ok(Values::from_iter(names))
}

pub fn decode(payload: &[u8]) -> Result<Option<Address>> {
    let (&[family, prefix, _, _, link @ ..], attributes) = payload
        .split_first_chunk::<8>()
        .context("an address message is cut short")?;
    let attributes = Attributes::parse(attributes)?;
    // On a point-to-point link the second is the peer's.
    let bytes = attributes
        .get(libc::IFA_LOCAL)
        .or(attributes.get(libc::IFA_ADDRESS));
    let Some(address) = family_from(family).and_then(|family| ip_at(family, bytes?)) else {
        return Ok(None);
    };
    Ok(Some(Address {
        link: u32::from_ne_bytes(link),
        net: IpNet::new(address, prefix)?,
    }))
}
