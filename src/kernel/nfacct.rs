//! nfacct counters.

use anyhow::{Result, bail};
use nix::libc;

use super::netlink::{ACK, Attributes, DUMP, Requests, Socket, netfilter_header};
use super::{Busy, error_code};
use crate::model::Counter;

const GET: u16 = 7 << 8 | 1;
const DELETE: u16 = 7 << 8 | 3;
const NAME: u16 = 1;
const PACKETS: u16 = 2;
const USE: u16 = 4;

pub fn list() -> Result<Vec<Counter>> {
    let mut counters = Vec::new();
    Socket::ask_subsystem("nfnetlink_acct", |mut socket| {
        socket.query(
            &Requests::one(GET, DUMP, &netfilter_header(None), |_| {}),
            |payload| {
                let counter = Attributes::of_message(payload)?;
                // The kernel's own list holds one reference.
                let references = counter.u32(USE).unwrap_or(0).saturating_sub(1) as usize;
                counters.push(Counter {
                    name: counter.string(NAME)?,
                    references,
                    packets: counter.array(PACKETS).map_or(0, u64::from_be_bytes),
                });
                Ok(())
            },
        )
    })?;
    Ok(counters)
}

/// False if it was gone already. `Busy` while a rule holds it.
pub fn delete(socket: &mut Socket, name: &str) -> Result<bool> {
    match socket.query(&delete_request(name), |_| Ok(())) {
        Err(error) if error_code(&error) == Some(libc::ENOENT) => Ok(false),
        Err(error) if error_code(&error) == Some(libc::EBUSY) => {
            bail!(Busy("the kernel says that it is still in use".into()))
        }
        other => other.map(|()| true),
    }
}

fn delete_request(name: &str) -> Requests {
    Requests::one(DELETE, ACK, &netfilter_header(None), |request| {
        request.string(NAME, name)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_delete_always_carries_a_name() {
        assert_eq!(
            super::delete_request("a").first().1.get(1),
            Some(&b"a\0"[..])
        );
    }
}
