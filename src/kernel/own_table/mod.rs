//! Writing small nftables tables of one's own, whole and in one transaction, and one kind of
//! rule into another's.

mod rule;

use std::cell::Cell;
use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::libc;

use super::CREATE;
use super::netlink::{ACK, Requests, Socket, Writer, netfilter_header};
use crate::model::{Family, NamedChains};
pub use rule::{Action, Field, Key, Packet, Set, Test, state};

const SUBSYSTEM: u16 = 10;
const NEW_TABLE: u16 = SUBSYSTEM << 8;
const DELETE_TABLE: u16 = SUBSYSTEM << 8 | 2;
const NEW_CHAIN: u16 = SUBSYSTEM << 8 | 3;
const NEW_RULE: u16 = SUBSYSTEM << 8 | 6;
const NEW_SET: u16 = SUBSYSTEM << 8 | 9;
const NEW_ELEMENTS: u16 = SUBSYSTEM << 8 | 12;
const DELETE_ELEMENTS: u16 = SUBSYSTEM << 8 | 14;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const BATCH_HEADER: [u8; 4] = [0, 0, 0, SUBSYSTEM as u8];

const EXPIRY: Duration = Duration::from_secs(120);
const LIST_ITEM: u16 = 1;
const SET_NAME: u16 = 2;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;

thread_local! {
    static WRITES: Cell<u32> = const { Cell::new(0) };
}

#[derive(Clone)]
pub struct Table {
    pub family: Family,
    pub name: String,
    /// Keys of the other family are passed over.
    pub sets: Vec<(Set, Vec<Key>)>,
    pub chains: Vec<Chain>,
}

#[derive(Clone)]
pub struct Chain {
    pub hook: Hook,
    pub priority: i32,
    pub rules: Vec<(Vec<Test>, Action)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    Prerouting = 0,
    Input = 1,
    Forward = 2,
    Output = 3,
    Postrouting = 4,
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Lasting,
    /// The kernel deletes it with the socket that wrote it. That came with Linux 5.13.
    Owned,
    /// Its sets empty themselves after `EXPIRY`.
    Expiring,
}

/// Tables that go when this is dropped.
pub struct Temporary {
    socket: Socket,
    tables: Vec<Table>,
    life: Life,
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if self.life == Life::Expiring {
            // If this fails, they stop acting by themselves.
            let _ = commit(&mut self.socket, |batch| {
                self.tables
                    .iter()
                    .for_each(|it| encode_removal(batch, it.family, &it.name));
            });
        }
    }
}

impl Temporary {
    /// They also go when the process ends in any way. `None` where the kernel cannot do that, or
    /// lacks something else that they need.
    pub fn write(tables: Vec<Table>) -> Result<Option<Self>> {
        Socket::ask_loading(|socket| Self::create(socket, tables, Life::Owned))
    }

    /// As `write`, for tables whose every rule tests a set. On an older kernel they outlast a
    /// killed process, but act for two minutes at most.
    pub fn write_on_any_kernel(tables: Vec<Table>) -> Result<Self> {
        match Self::write(tables.clone())? {
            Some(owned) => Ok(owned),
            None => Self::create(Socket::netfilter()?, tables, Life::Expiring),
        }
    }

    /// Fails as `write_on_any_kernel` would. The kernel undoes a transaction that has no end.
    pub fn try_out(tables: &[Table]) -> Result<()> {
        let mut batch = Requests::one(BATCH_BEGIN, 0, &BATCH_HEADER, |_| {});
        tables
            .iter()
            .for_each(|it| it.encode(&mut batch, Life::Expiring));
        submit(&mut Socket::netfilter()?, &batch)
    }

    fn create(mut socket: Socket, tables: Vec<Table>, life: Life) -> Result<Self> {
        commit(&mut socket, |batch| {
            tables.iter().for_each(|it| it.encode(batch, life))
        })?;
        Ok(Self {
            socket,
            tables,
            life,
        })
    }

    /// Each key goes to the table of its family.
    pub fn insert(&mut self, set: Set, keys: &[Key]) -> Result<()> {
        self.change(NEW_ELEMENTS, CREATE, set, keys)
    }

    /// Each must be in the set.
    pub fn remove(&mut self, set: Set, keys: &[Key]) -> Result<()> {
        self.change(DELETE_ELEMENTS, 0, set, keys)
    }

    fn change(&mut self, kind: u16, flags: u16, set: Set, keys: &[Key]) -> Result<()> {
        commit(&mut self.socket, |batch| {
            for table in &self.tables {
                table.encode_elements(batch, kind, flags, set, keys);
            }
        })
    }
}

/// Takes the place of a table of the same name, with no moment between the two.
pub fn write(table: &Table) -> Result<()> {
    commit(&mut Socket::netfilter()?, |batch| {
        encode_removal(batch, table.family, &table.name);
        table.encode(batch, Life::Lasting);
    })?;
    WRITES.set(writes() + 1);
    Ok(())
}

/// How often this thread's `write` and `insert_returns` have committed. Each such transaction
/// changes something, so it raises the ruleset's generation by exactly one.
pub fn writes() -> u32 {
    WRITES.get()
}

pub fn delete(family: Family, name: &str) -> Result<()> {
    commit(&mut Socket::netfilter()?, |batch| {
        encode_removal(batch, family, name)
    })
}

/// Puts a `return` with this comment first in each chain, in one transaction. iptables reads it
/// as one of its own rules.
pub fn insert_returns(places: &[NamedChains], comment: &str) -> Result<()> {
    const RULE_USER_DATA: u16 = 7;
    const COMMENT: u8 = 0;
    let record = [
        &[COMMENT, u8::try_from(comment.len() + 1)?],
        comment.as_bytes(),
        &[0],
    ]
    .concat();
    commit(&mut Socket::netfilter()?, |batch| {
        for place in places {
            for chain in &place.chains {
                push(
                    batch,
                    NEW_RULE,
                    CREATE,
                    place.family,
                    &place.table,
                    |request| {
                        request.string(RULE_CHAIN, chain);
                        request.nested(RULE_EXPRESSIONS, |it| rule::verdict(it, libc::NFT_RETURN));
                        request.bytes(RULE_USER_DATA, &record);
                    },
                );
            }
        }
    })?;
    WRITES.set(writes() + u32::from(places.iter().any(|it| !it.chains.is_empty())));
    Ok(())
}

/// Creating it first makes a missing table no error.
fn encode_removal(batch: &mut Requests, family: Family, name: &str) {
    push(batch, NEW_TABLE, CREATE, family, name, |_| {});
    push(batch, DELETE_TABLE, 0, family, name, |_| {});
}

/// The first attribute of every object names its table.
fn push(
    batch: &mut Requests,
    kind: u16,
    flags: u16,
    family: Family,
    table: &str,
    fill: impl FnOnce(&mut Writer),
) {
    const TABLE: u16 = 1;
    let header = netfilter_header(Some(family));
    batch.push(kind, flags | ACK, &header, |request| {
        request.string(TABLE, table);
        fill(request);
    });
}

fn commit(socket: &mut Socket, fill: impl FnOnce(&mut Requests)) -> Result<()> {
    let mut batch = Requests::one(BATCH_BEGIN, 0, &BATCH_HEADER, |_| {});
    let empty = batch.bytes().len();
    fill(&mut batch);
    if batch.bytes().len() == empty {
        return Ok(());
    }
    batch.push(BATCH_END, 0, &BATCH_HEADER, |_| {});
    submit(socket, &batch)
}

fn submit(socket: &mut Socket, batch: &Requests) -> Result<()> {
    socket.make_room(batch.bytes().len())?;
    let mut codes = Vec::new();
    let complete = socket.submit(batch, &mut |_, code| codes.push(code))?;
    if let Some(code) = codes.iter().find(|code| **code != 0) {
        return Err(io::Error::from_raw_os_error(*code).into());
    }
    ensure!(
        complete && !codes.is_empty(),
        "the kernel did not answer the transaction"
    );
    Ok(())
}

impl Table {
    fn encode(&self, batch: &mut Requests, life: Life) {
        const FLAGS: u16 = 2;
        const HAS_OWNER: u32 = 2;
        let flags = if life == Life::Owned { HAS_OWNER } else { 0 };
        self.create(batch, NEW_TABLE, libc::NLM_F_EXCL, |table| {
            table.u32(FLAGS, flags)
        });
        for (id, (set, keys)) in (1..).zip(&self.sets) {
            self.encode_set(batch, *set, id, keys, life);
            self.encode_elements(batch, NEW_ELEMENTS, CREATE, *set, keys);
        }
        for (number, chain) in (1..).zip(&self.chains) {
            self.encode_chain(batch, chain, number);
        }
    }

    fn create(&self, batch: &mut Requests, kind: u16, flags: i32, fill: impl FnOnce(&mut Writer)) {
        let flags = CREATE | flags as u16;
        push(batch, kind, flags, self.family, &self.name, fill);
    }

    fn encode_set(&self, batch: &mut Requests, set: Set, id: u32, keys: &[Key], life: Life) {
        const TIMEOUT: u16 = 11;
        const FLAGS: u16 = 3;
        const VALUE_TYPE: u16 = 6;
        const VALUE_LENGTH: u16 = 7;
        const KEY_TYPE: u16 = 4;
        const KEY_LENGTH: u16 = 5;
        const DESCRIPTION: u16 = 9;
        const ID: u16 = 10;
        let (key_type, length) = set.key_type_and_length(self.family);
        self.create(batch, NEW_SET, 0, |request| {
            request.string(SET_NAME, set.name);
            request.u32(KEY_TYPE, key_type);
            request.u32(KEY_LENGTH, length);
            request.u32(ID, id);
            let mut flags = 0;
            if life == Life::Expiring {
                flags |= libc::NFT_SET_TIMEOUT;
                request.bytes(TIMEOUT, &(EXPIRY.as_millis() as u64).to_be_bytes());
            }
            if keys.iter().any(|it| it.value.is_some()) {
                let fields = &[Field::DestinationAddress, Field::DestinationPort];
                let (value_type, length) = Set { fields, ..set }.key_type_and_length(self.family);
                flags |= libc::NFT_SET_MAP;
                request.u32(VALUE_TYPE, value_type);
                request.u32(VALUE_LENGTH, length);
            }
            let room = self.room_in(set).inspect(|_| flags |= libc::NFT_SET_EVAL);
            // With a size, the kernel does not grow a large hash table step by step. Half of it
            // stays free, so that a saved copy of the table can still be loaded on top of it.
            let is_large = life == Life::Lasting && flags == 0 && keys.len() > 1000;
            if let Some(size) = room.or(is_large.then_some(2 * keys.len() as u32)) {
                request.nested(DESCRIPTION, |it| rule::numbers(it, &[size]));
            }
            request.u32(FLAGS, flags.cast_unsigned());
        });
    }

    /// For a set that the rules fill.
    fn room_in(&self, wanted: Set) -> Option<u32> {
        let mut rules = self.chains.iter().flat_map(|it| &it.rules);
        rules.find_map(|(_, action)| match action {
            Action::Count { set, room } if set.name == wanted.name => Some(*room),
            _ => None,
        })
    }

    fn encode_elements(&self, batch: &mut Requests, kind: u16, flags: u16, set: Set, all: &[Key]) {
        const ELEMENTS: u16 = 3;
        const KEY: u16 = 1;
        const VALUE: u16 = 2;
        /// So few that the longest keys fit in one attribute.
        const AT_ONCE: usize = 700;
        let own: Vec<_> = all.iter().filter(|it| it.family == self.family).collect();
        // Without elements a delete would empty the set, and no chunk is empty.
        for keys in own.chunks(AT_ONCE) {
            push(batch, kind, flags, self.family, &self.name, |request| {
                request.string(SET_NAME, set.name);
                request.nested(ELEMENTS, |list| {
                    for key in keys {
                        list.nested(LIST_ITEM, |element| {
                            rule::value(element, KEY, &key.bytes);
                            if let Some(value) = &key.value {
                                rule::value(element, VALUE, value);
                            }
                        });
                    }
                });
            });
        }
    }

    fn encode_chain(&self, batch: &mut Requests, chain: &Chain, number: u32) {
        const NAME: u16 = 3;
        const HOOK: u16 = 4;
        const TYPE: u16 = 7;
        let name = format!("{:?}-{number}", chain.hook).to_lowercase();
        let is_nat = chain.rules.iter().any(|(tests, action)| {
            action.is_nat() || tests.iter().any(|test| matches!(test, Test::Unbound))
        });
        self.create(batch, NEW_CHAIN, 0, |request| {
            request.string(NAME, &name);
            request.string(TYPE, if is_nat { "nat" } else { "filter" });
            request.nested(HOOK, |place| {
                rule::numbers(place, &[chain.hook as u32, chain.priority.cast_unsigned()])
            });
        });
        for (tests, action) in &chain.rules {
            self.create(batch, NEW_RULE, libc::NLM_F_APPEND, |request| {
                request.string(RULE_CHAIN, &name);
                request.nested(RULE_EXPRESSIONS, |rule| {
                    tests.iter().for_each(|it| it.encode(rule, self.family));
                    action.encode(rule, self.family);
                });
            });
        }
    }
}
