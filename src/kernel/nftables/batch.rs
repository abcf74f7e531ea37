//! Delete-only transactions. They never make the kernel validate the ruleset again.

use std::{fmt, io};

use anyhow::{Context, Result, anyhow, bail};
use nix::libc;

use super::{CHAIN_NAME, RULE_CHAIN, RULE_HANDLE, Ruleset, SUBSYSTEM, TABLE, changed_by_another};
use crate::kernel::netlink::{ACK, Requests, netfilter_header};
use crate::model::Family;

const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const BATCH_GENERATION: u16 = 1;
const DELETE_TABLE: u16 = SUBSYSTEM << 8 | 2;
const DELETE_CHAIN: u16 = SUBSYSTEM << 8 | 5;
const DELETE_RULE: u16 = SUBSYSTEM << 8 | 8;
const BATCH_HEADER: [u8; 4] = [0, 0, 0, SUBSYSTEM as u8];
/// Covers the begin and end messages.
const FRAME_BYTES: usize = 64;

pub struct Delete<'a> {
    pub family: Family,
    pub table: &'a str,
    pub object: Object<'a>,
}

/// Chains go by name: the kernel hashes names, but walks a list for a handle.
#[derive(Clone, Copy)]
pub enum Object<'a> {
    Rule {
        chain: &'a str,
        handle: u64,
    },
    RulesOf {
        chain: &'a str,
    },
    /// With its rules. Whatever jumps to it must have gone earlier.
    Chain(&'a str),
    /// With all that is in it.
    WholeTable,
}

/// The kernel refused to delete a chain that something still jumps to.
#[derive(Debug)]
pub struct InUse;

impl fmt::Display for InUse {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a rule or map still refers to it")
    }
}

impl std::error::Error for InUse {}

impl Ruleset {
    /// Deletes in one transaction. Where the send buffer cannot be made large enough, as in a
    /// user namespace, it takes several, in order. `committed` hears of each delete's position.
    pub fn delete(&mut self, deletes: &[Delete], committed: &mut dyn FnMut(usize)) -> Result<()> {
        let total: usize = deletes.iter().map(Delete::size_bound).sum();
        let room = self.socket.make_room(total + FRAME_BYTES)? - FRAME_BYTES;
        let mut start = 0;
        while start < deletes.len() {
            let mut used = 0;
            let fitting = deletes[start..].iter().take_while(|delete| {
                used += delete.size_bound();
                used <= room
            });
            let end = start + fitting.count().max(1);
            self.commit(&deletes[start..end])?;
            (start..end).for_each(&mut *committed);
            start = end;
        }
        Ok(())
    }

    fn commit(&mut self, deletes: &[Delete]) -> Result<()> {
        let mut batch = Requests::one(BATCH_BEGIN, 0, &BATCH_HEADER, |begin| {
            begin.bytes(BATCH_GENERATION, &self.generation.to_be_bytes());
        });
        // Silence is no success, but an answer to each would overflow the receive buffer.
        for (position, delete) in (1..).zip(deletes) {
            delete.encode(&mut batch, if position == deletes.len() { ACK } else { 0 });
        }
        batch.push(BATCH_END, 0, &BATCH_HEADER, |_| {});

        let (mut acknowledged, mut refusal) = (false, None);
        self.socket
            .submit(&batch, &mut |position, code| match code {
                0 => acknowledged = true,
                _ => drop(refusal.get_or_insert((position, code))),
            })?;
        let Some((position, code)) = refusal else {
            self.count_commit();
            return acknowledged
                .then_some(())
                .context("the kernel did not answer the transaction");
        };
        let cause = match code {
            libc::ERESTART => bail!(changed_by_another()),
            libc::EBUSY => anyhow!(InUse),
            _ => anyhow!(io::Error::from_raw_os_error(code)),
        };
        Err(
            match position.checked_sub(1).and_then(|index| deletes.get(index)) {
                Some(delete) => cause.context(format!("cannot delete {delete}")),
                None => cause.context("the kernel refused the transaction"),
            },
        )
    }
}

impl Delete<'_> {
    fn chain(&self) -> &str {
        match self.object {
            Object::Rule { chain, .. } | Object::RulesOf { chain } | Object::Chain(chain) => chain,
            Object::WholeTable => "",
        }
    }

    fn size_bound(&self) -> usize {
        const HEADERS_AND_HANDLE: usize = 48;
        HEADERS_AND_HANDLE + self.table.len() + self.chain().len()
    }

    fn encode(&self, batch: &mut Requests, flags: u16) {
        let kind = match self.object {
            Object::Rule { .. } | Object::RulesOf { .. } => DELETE_RULE,
            Object::Chain(_) => DELETE_CHAIN,
            Object::WholeTable => DELETE_TABLE,
        };
        batch.push(
            kind,
            flags,
            &netfilter_header(Some(self.family)),
            |request| {
                request.string(TABLE, self.table);
                match self.object {
                    Object::Rule { chain, handle } => {
                        request.string(RULE_CHAIN, chain);
                        request.bytes(RULE_HANDLE, &handle.to_be_bytes());
                    }
                    Object::RulesOf { chain } => request.string(RULE_CHAIN, chain),
                    Object::Chain(chain) => request.string(CHAIN_NAME, chain),
                    Object::WholeTable => {}
                }
            },
        );
    }
}

impl fmt::Display for Delete<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.object {
            Object::Rule { chain, handle } => write!(out, "rule {handle} of {chain} in ")?,
            Object::RulesOf { chain } => write!(out, "the rules of {chain} in ")?,
            Object::Chain(chain) => write!(out, "chain {chain} in ")?,
            Object::WholeTable => {}
        }
        write!(out, "table {} {}", self.family, self.table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_delete_carries_its_family_and_selectors() {
        let name = Some(&b"A\0"[..]);
        let handle = Some(&[0, 0, 0, 0, 0, 0, 0, 7][..]);
        for (object, second, third) in [
            (
                Object::Rule {
                    chain: "A",
                    handle: 7,
                },
                name,
                handle,
            ),
            (Object::RulesOf { chain: "A" }, name, None),
            (Object::Chain("A"), None, name),
            (Object::WholeTable, None, None),
        ] {
            let (delete, mut batch) = (
                Delete {
                    family: Family::Ip6,
                    table: "nat",
                    object,
                },
                Requests::default(),
            );
            delete.encode(&mut batch, 0);
            let (header, request) = batch.first();
            assert_eq!(header, [10, 0, 0, 0]);
            assert_eq!(
                [1, 2, 3].map(|kind| request.get(kind)),
                [Some(&b"nat\0"[..]), second, third]
            );
            assert!(batch.bytes().len() <= delete.size_bound());
        }
    }
}
