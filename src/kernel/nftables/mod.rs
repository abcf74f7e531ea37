//! nf_tables: reading tables, and deleting from them under the generation id.

mod batch;
mod register;
mod rule;
mod sets;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use nix::libc;

use super::netlink::{ACK, Attributes, DUMP, Requests, Socket, netfilter_header};
use super::{Busy, SetNames, c_bytes, c_string, error_code, family_from, family_number};
use crate::model::{Chain, Family, Rule, Table};
pub use batch::{Delete, InUse, Object};
pub use rule::decode as decode_rule;

const SUBSYSTEM: u16 = 10;
const GET_TABLE: u16 = SUBSYSTEM << 8 | 1;
const GET_CHAIN: u16 = SUBSYSTEM << 8 | 4;
const GET_RULE: u16 = SUBSYSTEM << 8 | 7;
const GET_GENERATION: u16 = SUBSYSTEM << 8 | 16;

/// The first attribute of every object names its table.
const TABLE: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const TABLE_IS_DORMANT: u32 = 1;
const TABLE_HAS_OWNER: u32 = 2;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const INPUT_HOOK: u32 = 1;
const CHAIN_POLICY: u16 = 5;
const POLICY_DROP: u32 = 0;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const DATA_VALUE: u16 = 1;
const GENERATION_ID: u16 = 1;
const ANY_FAMILY: u8 = 0;
const INET: u8 = 1;

/// The ruleset at one generation. Once anyone else commits, its reads and deletes are `Busy`.
///
/// Dropping it waits until the kernel has let go of what deleted rules held.
pub struct Ruleset {
    socket: Socket,
    generation: u32,
    /// The real names of chains whose names are not UTF-8.
    odd_names: BTreeMap<String, Vec<u8>>,
    /// By the table's family and name.
    maps: BTreeMap<(u8, String), rule::Maps>,
}

pub struct TableHeader {
    pub family: Family,
    pub is_inet: bool,
    pub name: String,
    pub locked: bool,
    pub is_dormant: bool,
}

impl Ruleset {
    /// `None` where the kernel has no nf_tables.
    pub fn open() -> Result<Option<Self>> {
        Socket::ask_subsystem("nf_tables", |mut socket| {
            let generation = generation(&mut socket)?;
            Ok(Self {
                socket,
                generation,
                odd_names: BTreeMap::new(),
                maps: BTreeMap::new(),
            })
        })
    }

    /// A dump notices only the commits that happen during it, so call this after the last read.
    pub fn ensure_unchanged(&mut self) -> Result<()> {
        if generation(&mut self.socket)? != self.generation {
            bail!(changed_by_another());
        }
        Ok(())
    }

    /// The tables that see IP packets. One of the family `inet` is listed for both families.
    pub fn tables(&mut self) -> Result<Vec<TableHeader>> {
        let mut tables = Vec::new();
        self.socket
            .query(&dump(GET_TABLE, ANY_FAMILY, &[]), |payload| {
                let table = Attributes::of_message(payload)?;
                let (flags, is_inet) = (table.u32(TABLE_FLAGS).unwrap_or(0), payload[0] == INET);
                for family in Family::BOTH {
                    if is_inet || family_from(payload[0]) == Some(family) {
                        tables.push(TableHeader {
                            family,
                            is_inet,
                            name: table.string(TABLE)?,
                            locked: flags & TABLE_HAS_OWNER != 0,
                            is_dormant: flags & TABLE_IS_DORMANT != 0,
                        });
                    }
                }
                Ok(())
            })?;
        Ok(tables)
    }

    /// Fills in the chains, without their rules, of tables of one nftables family. The kernel
    /// cannot dump the chains of a single table.
    pub fn read_chains(&mut self, tables: &mut [Table]) -> Result<()> {
        let Some(family) = tables.first().map(family_of) else {
            return Ok(());
        };
        self.socket.query(&dump(GET_CHAIN, family, &[]), |payload| {
            let chain = Attributes::of_message(payload)?;
            let owner = c_bytes(chain.require(TABLE)?);
            if let Some(table) = tables.iter_mut().find(|it| it.name.as_bytes() == owner) {
                let real_name = c_bytes(chain.require(CHAIN_NAME)?);
                let name = c_string(real_name);
                if name.len() != real_name.len() {
                    self.odd_names.insert(name.clone(), real_name.to_vec());
                }
                let hook = chain.get(CHAIN_HOOK).map(Attributes::parse).transpose()?;
                let on_input = hook
                    .as_ref()
                    .filter(|it| it.u32(HOOK_NUMBER) == Some(INPUT_HOOK));
                table.chains.push(Chain {
                    name,
                    is_base: hook.is_some(),
                    drops_by_policy: chain.u32(CHAIN_POLICY) == Some(POLICY_DROP),
                    input_priority: on_input
                        .and_then(|it| it.array(HOOK_PRIORITY))
                        .map(i32::from_be_bytes),
                    rules: None,
                });
            }
            Ok(())
        })
    }

    /// One chain at a time, because a table-wide dump takes quadratic time.
    pub fn rules(&mut self, table: &Table, chain: usize, sets: &SetNames) -> Result<Vec<Rule>> {
        let name = &table.chains[chain].name;
        let name = self
            .odd_names
            .get(name)
            .map_or(name.as_bytes(), Vec::as_slice);
        let maps = &self.maps[&(family_of(table), table.name.clone())];
        let request = dump(GET_RULE, family_of(table), &[table.name.as_bytes(), name]);
        let mut rules = Vec::new();
        self.socket.query(&request, |payload| {
            let rule = Attributes::of_message(payload)?;
            // Old kernels ignore the filter.
            if c_bytes(rule.require(TABLE)?) == table.name.as_bytes()
                && c_bytes(rule.require(RULE_CHAIN)?) == name
            {
                rules.push(rule::decode(&rule, table.family, sets, maps)?);
            }
            Ok(())
        })?;
        Ok(rules)
    }

    /// An object that is missing reads as empty. If it has just vanished, the generation tells.
    fn read(&mut self, request: &Requests, visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        match self.socket.query(request, visit) {
            Err(error) if error_code(&error) == Some(libc::ENOENT) => Ok(()),
            other => other,
        }
    }
}

/// `names` narrow the dump: the table, then the chain or set in it.
fn dump(kind: u16, family: u8, names: &[&[u8]]) -> Requests {
    Requests::one(kind, DUMP, &[family, 0, 0, 0], |request| {
        (TABLE..)
            .zip(names)
            .for_each(|(attribute, name)| request.string(attribute, name));
    })
}

fn family_of(table: &Table) -> u8 {
    match table.is_inet {
        true => INET,
        false => family_number(table.family),
    }
}

fn generation(socket: &mut Socket) -> Result<u32> {
    let mut id = None;
    socket.query(
        &Requests::one(GET_GENERATION, ACK, &netfilter_header(None), |_| {}),
        |payload| {
            id = Attributes::of_message(payload)?.u32(GENERATION_ID);
            Ok(())
        },
    )?;
    id.context("the kernel did not tell the ruleset's generation")
}

fn changed_by_another() -> Busy {
    Busy("another program kept changing the nftables ruleset".into())
}
