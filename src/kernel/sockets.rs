//! The sockets of this network namespace.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, SockaddrIn, bind, setsockopt, socket, sockopt,
};

use super::conntrack::Ends;
use super::{ip_at, unless_missing};
use crate::model::Family;

const OWN: &str = "thread-self";
const TIME_WAIT: u8 = 6;
/// Also the state of a UDP socket that is not connected.
const CLOSE: u8 = 7;
const LISTEN: u8 = 10;

pub struct Listener {
    /// One that reaches it from this node.
    pub address: SocketAddr,
    pub(super) inode: u64,
}

struct Row {
    local: SocketAddr,
    peer: Option<SocketAddr>,
    state: u8,
    inode: u64,
}

/// The local address of each TCP and UDP socket that is connected and can still send or receive.
pub fn local_addresses() -> Result<Vec<IpAddr>> {
    read(OWN, &["tcp", "tcp6", "udp", "udp6"], connected_address)
}

/// The connected UDP sockets with their inodes, here or in the namespace of a process.
pub fn connected_udp(beside: Option<u32>) -> Result<Vec<(Ends, u64)>> {
    let process = beside.map_or(OWN.into(), |pid| pid.to_string());
    read(&process, &["udp", "udp6"], |row| {
        let destination = row.peer.filter(|_| row.state != CLOSE)?;
        let source = row.local;
        Some((
            Ends {
                source,
                destination,
            },
            row.inode,
        ))
    })
}

/// Where each connected TCP and UDP socket really sends to, by its inode.
pub fn destinations() -> Result<BTreeMap<u64, SocketAddr>> {
    let connected = |row: Row| Some((row.inode, row.peer.filter(|it| it.port() != 0)?));
    Ok(BTreeMap::from_iter(read(
        OWN,
        &["tcp", "tcp6", "udp", "udp6"],
        connected,
    )?))
}

pub fn listeners() -> Result<Vec<Listener>> {
    read(OWN, &["tcp", "tcp6"], listener)
}

/// Far quicker than `listeners`, and never in the way of a server that is starting.
pub fn is_port_taken(port: u16) -> Result<bool> {
    let probe = socket(
        AddressFamily::Inet,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    setsockopt(&probe, sockopt::ReuseAddr, &true)?;
    Ok(bind(probe.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, port)) == Err(Errno::EADDRINUSE))
}

fn connected_address(row: Row) -> Option<IpAddr> {
    (![TIME_WAIT, CLOSE, LISTEN].contains(&row.state)).then_some(row.local.ip())
}

fn listener(row: Row) -> Option<Listener> {
    let (mut address, inode) = (row.local, row.inode);
    // Go's wildcard listeners take both families.
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    (row.state == LISTEN).then_some(Listener { address, inode })
}

/// The kernel resumes a UDP table by counting rows, so a socket that closes between two pages hides
/// the next page's first row. A second reading, whose pages end elsewhere, has that row.
fn read<T>(process: &str, tables: &[&str], keep: fn(Row) -> Option<T>) -> Result<Vec<T>> {
    const HALF_A_PAGE: u64 = 2048;
    let mut kept = Vec::new();
    for name in tables {
        let path = format!("/proc/{process}/net/{name}");
        let mut rows = read_rows(&path, 0, keep)?;
        if name.starts_with("udp") {
            rows.extend(read_rows(&path, HALF_A_PAGE, keep)?);
            rows.sort_by_key(|(inode, _)| *inode);
            rows.dedup_by_key(|(inode, _)| *inode);
        }
        kept.extend(rows.into_iter().map(|(_, it)| it));
    }
    Ok(kept)
}

/// Each with its socket's inode. The first page is cut short at `shift` bytes, unless that is zero.
fn read_rows<T>(path: &str, shift: u64, keep: fn(Row) -> Option<T>) -> Result<Vec<(u64, T)>> {
    let (failed, mut rows) = (|| format!("cannot read {path}"), Vec::new());
    if let Some(table) = &unless_missing(File::open(path)).with_context(failed)? {
        for line in BufReader::new(table.take(shift).chain(table)).lines() {
            let row = row(&line.with_context(failed)?);
            rows.extend(row.and_then(|it| Some((it.inode, keep(it)?))));
        }
    }
    Ok(rows)
}

fn row(line: &str) -> Option<Row> {
    let columns: Vec<_> = line.split_whitespace().collect();
    let &[_, local, peer, state, .., inode] = columns.first_chunk::<10>()?;
    Some(Row {
        local: listed_address(local)?,
        peer: listed_address(peer),
        state: u8::from_str_radix(state, 16).ok()?,
        inode: inode.parse().ok()?,
    })
}

/// The kernel prints an address as 32-bit numbers in its own byte order.
fn listed_address(text: &str) -> Option<SocketAddr> {
    let (digits, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..digits.len()).step_by(8) {
        let word = u32::from_str_radix(digits.get(start..start + 8)?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    let address = ip_at(Family::Ip6, &bytes).or(ip_at(Family::Ip, &bytes))?;
    let port = u16::from_str_radix(port, 16).ok()?;
    Some(SocketAddr::new(address.to_canonical(), port))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_inode(start: &str) -> Option<Row> {
        row(&format!(
            "{start} 00000000:00000000 00:00000000 00000000 0 0 4711 1"
        ))
    }

    #[test]
    fn only_a_connected_socket_has_a_local_address() {
        for (line, address) in [
            ("sl local_address rem_address st", None),
            ("0: 0100600A:9C40 0100600A:01BB 01", Some("10.96.0.1")),
            ("1: 0100600A:9C40 0100600A:01BB 06", None),
            ("2: 0100600A:0016 00000000:0000 0A", None),
            (
                "3: 0000000000000000FFFF00000100600A:9C40 0:0 08",
                Some("10.96.0.1"),
            ),
            (
                "4: 000000FD000000000000000001000000:9C40 0:0 01",
                Some("fd00::1"),
            ),
        ] {
            let found = with_inode(line).and_then(connected_address);
            assert_eq!(found, address.map(|it| it.parse().unwrap()));
        }
    }

    #[test]
    fn a_wildcard_listener_is_reached_on_localhost() {
        let line = "0: 00000000000000000000000000000000:2809 0:0 0A";
        let found = with_inode(line).and_then(listener).unwrap();
        assert_eq!(found.address.to_string(), "127.0.0.1:10249");
        assert_eq!(found.inode, 4711);
        let connected = with_inode("0: 0100007F:2809 0100007F:9C40 01");
        assert!(connected.and_then(listener).is_none());
    }
}
