//! The connected sockets of this network namespace.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;

use anyhow::{Context, Result};

use super::{ip_at, unless_missing};
use crate::model::Family;

/// TIME_WAIT, CLOSE and LISTEN. A UDP socket that is not connected is in CLOSE.
const NOT_CONNECTED: [&str; 3] = ["06", "07", "0A"];

/// The local address of each TCP and UDP socket that is connected and can still send or receive.
pub fn local_addresses() -> Result<Vec<IpAddr>> {
    let mut addresses = Vec::new();
    for name in ["tcp", "tcp6", "udp", "udp6"] {
        let path = format!("/proc/net/{name}");
        let failed = || format!("cannot read {path}");
        let table = unless_missing(File::open(&path)).with_context(failed)?;
        for line in table.into_iter().flat_map(|it| BufReader::new(it).lines()) {
            addresses.extend(local_address(&line.with_context(failed)?));
        }
    }
    Ok(addresses)
}

/// The kernel prints an address as 32-bit numbers in its own byte order.
fn local_address(line: &str) -> Option<IpAddr> {
    let mut fields = line.split_whitespace();
    let (digits, _) = fields.nth(1)?.split_once(':')?;
    fields.nth(1).filter(|it| !NOT_CONNECTED.contains(it))?;
    let mut bytes = Vec::new();
    for start in (0..digits.len()).step_by(8) {
        let word = u32::from_str_radix(digits.get(start..start + 8)?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    let family = if bytes.len() == 4 {
        Family::Ip
    } else {
        Family::Ip6
    };
    Some(ip_at(family, &bytes)?.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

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
            assert_eq!(local_address(line), address.map(|it| it.parse().unwrap()));
        }
    }
}
