//! nf_tables: reading tables, and deleting from them under the generation id.

mod batch;
mod chains;
mod register;
mod rule;
mod sets;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use nix::libc;

use super::netlink::{ACK, Attributes, DUMP, Requests, Socket, netfilter_header};
use super::{
    Busy, SetNames, c_bytes, c_string, error_code, family_from, family_number, ip_at, own_table,
};
use crate::model::{Family, Rule, Table, Target};
pub use batch::{Delete, InUse, Object};
pub use rule::{decode as decode_rule, jump as decode_jump};
pub use sets::Element;
pub use walk::{Hints, Interest, Missed, is_worth_walking};

const SUBSYSTEM: u16 = 10;
const GET_TABLE: u16 = SUBSYSTEM << 8 | 1;
const GET_RULE: u16 = SUBSYSTEM << 8 | 7;
const GET_GENERATION: u16 = SUBSYSTEM << 8 | 16;

/// The first attribute of every object names its table.
const TABLE: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const TABLE_USE: u16 = 3;
const TABLE_IS_DORMANT: u32 = 1;
const TABLE_HAS_OWNER: u32 = 2;
const CHAIN_NAME: u16 = 3;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const DATA_VALUE: u16 = 1;
const GENERATION_ID: u16 = 1;
const ANY_FAMILY: u8 = 0;
const INET: u8 = 1;
/// How nft begins the name of a map that is written inside a rule.
const ANONYMOUS_MAP: &str = "__map";

/// The ruleset at one generation. Once anyone else commits, its reads and deletes are `Busy`.
///
/// Dropping it waits until the kernel has let go of what deleted rules held.
pub struct Ruleset {
    socket: Socket,
    generation: u32,
    /// The count of `own_table::writes` that `generation` includes.
    own_writes: u32,
    /// The real names of chains whose names are not UTF-8.
    odd_names: BTreeMap<String, Vec<u8>>,
    /// By the table's family and name.
    maps: BTreeMap<(u8, String), rule::Maps>,
    /// How many chains, sets and other named objects each table holds, by the same key.
    objects: BTreeMap<(u8, String), usize>,
    /// The rules that a walk has read, by family, table and chain. A long chain is slow to read.
    walked_rules: BTreeMap<(u8, String, String), Vec<Vec<u8>>>,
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
                own_writes: own_table::writes(),
                odd_names: BTreeMap::new(),
                maps: BTreeMap::new(),
                objects: BTreeMap::new(),
                walked_rules: BTreeMap::new(),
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

    /// For a caller to whom it makes no difference what this thread has written through `own_table`
    /// meanwhile. Anybody else's commit still makes the ruleset `Busy`.
    pub fn overlook_own_writes(&mut self) {
        (self.own_writes..own_table::writes()).for_each(|_| self.count_commit());
        self.own_writes = own_table::writes();
    }

    fn count_commit(&mut self) {
        // Zero is skipped, since it would turn a transaction's check off.
        self.generation = self.generation.wrapping_add(1).max(1);
    }

    /// The tables that see IP packets. One of the family `inet` is listed for both families.
    pub fn tables(&mut self) -> Result<Vec<TableHeader>> {
        let mut tables = Vec::new();
        self.socket
            .query(&dump(GET_TABLE, ANY_FAMILY, &[]), |payload| {
                let table = Attributes::of_message(payload)?;
                let (flags, is_inet) = (table.u32(TABLE_FLAGS).unwrap_or(0), payload[0] == INET);
                let objects = table.u32(TABLE_USE).context("a table without a count")?;
                self.objects
                    .insert((payload[0], table.string(TABLE)?), objects as usize);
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

    /// One chain at a time, because a table-wide dump takes quadratic time.
    pub fn rules(&mut self, table: &Table, chain: usize, sets: &SetNames) -> Result<Vec<Rule>> {
        let (family, name) = (family_of(table), &table.chains[chain].name);
        let key = (family, table.name.clone(), name.clone());
        let walked = self.walked_rules.remove(&key);
        let name = self
            .odd_names
            .get(name)
            .map_or(name.as_bytes(), Vec::as_slice);
        let maps = &self.maps[&(family, table.name.clone())];
        let mut rules = Vec::new();
        let mut add = |payload: &[u8]| {
            let rule = Attributes::of_message(payload)?;
            // Old kernels ignore the filter.
            if c_bytes(rule.require(TABLE)?) == table.name.as_bytes()
                && c_bytes(rule.require(RULE_CHAIN)?) == name
            {
                rules.push(rule::decode(&rule, table.family, sets, maps)?);
            }
            Ok(())
        };
        let request = dump(GET_RULE, family, &[table.name.as_bytes(), name]);
        match walked {
            Some(payloads) => payloads.into_iter().try_for_each(|it| add(&it))?,
            None => self.socket.query(&request, add)?,
        }
        Ok(rules)
    }

    /// Whether a chain has a rule with this comment. It reads no further than the first.
    pub fn has_comment(
        &mut self,
        family: Family,
        table: &str,
        chain: &str,
        comment: &str,
    ) -> Result<bool> {
        let mut is_found = false;
        let outcome = self.visit_rules(family, table, chain, |_, rule| {
            is_found = rule.comment == comment;
            ensure!(!is_found, "the rest is not needed");
            Ok(())
        });
        if is_found {
            // Only closing its socket ends a listing.
            self.socket = Socket::netfilter()?;
            return Ok(true);
        }
        outcome.map(|()| false)
    }

    /// The handles of a chain's rules that have this comment. None if the chain has gone.
    pub fn commented(
        &mut self,
        family: Family,
        table: &str,
        chain: &str,
        comment: &str,
    ) -> Result<Vec<u64>> {
        let mut handles = Vec::new();
        self.visit_rules(family, table, chain, |_, rule| {
            handles.extend((rule.comment == comment).then_some(rule.id));
            Ok(())
        })?;
        Ok(handles)
    }

    /// All endpoints that the rules of a chain, or of those that it reaches, send connections to.
    pub fn endpoints(
        &mut self,
        family: Family,
        table: &str,
        chain: &str,
    ) -> Result<Vec<SocketAddr>> {
        let (mut found, mut seen, mut unread) =
            (Vec::new(), BTreeSet::new(), vec![chain.to_owned()]);
        while let Some(chain) = unread.pop() {
            let (mut reached, mut maps) = (Vec::new(), Vec::new());
            self.visit_rules(family, table, &chain, |message, rule| {
                found.extend(rule.endpoint.as_deref());
                reached.extend(rule.jump().map(str::to_owned));
                maps.extend(rule::maps_used(message)?);
                Ok(())
            })?;
            for map in maps {
                let map = c_string(&map);
                // A map with a name of its own may hold other Services' endpoints too.
                let is_the_rules_own = map.starts_with(ANONYMOUS_MAP);
                self.visit_set(family, table, &map, |element| match element.target {
                    Target::Chain(chain) => reached.push(chain),
                    _ if is_the_rules_own => found.extend(address_in(family, element.value)),
                    _ => {}
                })?;
            }
            unread.extend(reached.into_iter().filter(|it| seen.insert(it.clone())));
        }
        Ok(found)
    }

    /// Each rule comes without what its sets and maps would tell.
    fn visit_rules(
        &mut self,
        family: Family,
        table: &str,
        chain: &str,
        mut visit: impl FnMut(&Attributes, Rule) -> Result<()>,
    ) -> Result<()> {
        let names = [table.as_bytes(), chain.as_bytes()];
        self.read(&dump(GET_RULE, family_number(family), &names), |payload| {
            let message = Attributes::of_message(payload)?;
            // Old kernels ignore the filter.
            if [message.require(TABLE)?, message.require(RULE_CHAIN)?].map(c_bytes) != names {
                return Ok(());
            }
            visit(
                &message,
                rule::decode(&message, family, &SetNames::new(), &rule::Maps::new())?,
            )
        })
    }

    /// An object that is missing reads as empty. If it has just vanished, the generation tells.
    fn read(&mut self, request: &Requests, visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        match self.socket.query(request, visit) {
            Err(error) if error_code(&error) == Some(libc::ENOENT) => Ok(()),
            other => other,
        }
    }
}

/// In a set's key or value: an address, and a port that is padded to four bytes.
pub fn address_in(family: Family, bytes: &[u8]) -> Option<SocketAddr> {
    let (address, &[high, low, _, _]) = bytes.split_last_chunk()?;
    let port = u16::from_be_bytes([high, low]);
    Some(SocketAddr::new(ip_at(family, address)?, port))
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
