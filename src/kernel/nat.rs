//! The rules that translate addresses, in any table of the calling thread's namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::Result;
use nix::libc;

use super::netlink::{ACK, Attributes, DUMP, Requests, Socket};
use super::nftables::{decode_rule, is_worth_walking};
use super::xtables::LegacyTable;
use super::{SetNames, c_bytes, c_string, error_code, family_from, unless_missing};
use crate::model::{Chain, Family, Rule, Table};

const GET_TABLE: u16 = 10 << 8 | 1;
const GET_CHAIN: u16 = 10 << 8 | 4;
const GET_RULE: u16 = 10 << 8 | 7;
const TABLE: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const TABLE_USE: u16 = 3;
const TABLE_IS_DORMANT: u32 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const RULE_CHAIN: u16 = 2;
/// The priority of a table that changes only sources.
const NEVER: i32 = i32::MIN;

/// Where to look, by names.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub table: fn(&str) -> bool,
    /// It gets the table's name too.
    pub chain: fn(&str, &str) -> bool,
}

pub const EVERYWHERE: Wanted = Wanted {
    table: |_| true,
    chain: |_, _| true,
};

pub struct Translation {
    pub family: Family,
    pub table: String,
    pub chain: String,
    /// The highest priority at which its table changes destinations.
    pub priority: i32,
    pub rule: Rule,
}

/// Names need not be UTF-8.
type Name = Vec<u8>;

#[derive(Default)]
struct NftTable {
    chains: BTreeSet<Name>,
    priority: Option<i32>,
}

/// Those that change a destination. `Busy` if they kept changing.
pub fn translations(wanted: Wanted) -> Result<Vec<Translation>> {
    let mut found = of_either_end(wanted)?;
    found.retain(|it| it.rule.translates && it.priority > NEVER);
    Ok(found)
}

fn is_nat(rule: &Rule) -> bool {
    rule.translates || rule.translates_source
}

/// Also those that change a source. Any of them keeps netfilter tracking and translating.
pub fn of_either_end(wanted: Wanted) -> Result<Vec<Translation>> {
    let mut found = Socket::ask_subsystem("nf_tables", |socket| in_nftables(socket, wanted))?
        .unwrap_or_default();
    for family in Family::BOTH {
        let path = format!("/proc/thread-self/net/{family}_tables_names");
        let names = unless_missing(fs::read_to_string(path))?.unwrap_or_default();
        if !names
            .lines()
            .any(|name| name == "nat" && (wanted.table)(name))
        {
            continue;
        }
        let blob = LegacyTable::read(family, "nat".into())?.blob;
        let chains = blob.chains().into_iter().enumerate();
        for (position, chain) in chains.filter(|(_, chain)| (wanted.chain)("nat", &chain.name)) {
            let rules = blob.rules(position, &SetNames::new())?.into_iter();
            found.extend(rules.filter(is_nat).map(|rule| Translation {
                family,
                table: "nat".into(),
                chain: chain.name.clone(),
                priority: libc::NF_IP_PRI_NAT_DST,
                rule,
            }));
        }
    }
    Ok(found)
}

fn in_nftables(mut socket: Socket, wanted: Wanted) -> Result<Vec<Translation>> {
    let mut found = Vec::new();
    for number in [libc::NFPROTO_INET, libc::NFPROTO_IPV4, libc::NFPROTO_IPV6].map(|it| it as u8) {
        let families = family_from(number).map_or(Family::BOTH.into(), |it| vec![it]);
        for (
            name,
            NftTable {
                mut chains,
                priority,
            },
        ) in tables(&mut socket, number, wanted)?
        {
            let (Some(priority), table) = (priority, c_string(&name)) else {
                continue;
            };
            let mut unread = chains.clone();
            while let Some(chain) = unread.pop_first() {
                let request = request(
                    GET_RULE,
                    DUMP,
                    number,
                    &[(TABLE, &name), (RULE_CHAIN, &chain)],
                );
                read(&mut socket, &request, |message| {
                    // Old kernels ignore the filter.
                    if c_bytes(message.require(RULE_CHAIN)?) != chain {
                        return Ok(());
                    }
                    for &family in &families {
                        let rule =
                            decode_rule(message, family, &SetNames::new(), &BTreeMap::new())?;
                        let next = rule.jump().filter(|it| (wanted.chain)(&table, it));
                        unread.extend(next.map(Name::from).filter(|it| chains.insert(it.clone())));
                        found.extend(is_nat(&rule).then(|| Translation {
                            family,
                            table: table.clone(),
                            chain: c_string(&chain),
                            priority,
                            rule,
                        }));
                    }
                    Ok(())
                })?;
            }
        }
    }
    Ok(found)
}

/// Those of one family that are wanted and awake. Where the family has too many chains to list, one
/// of iptables' tables comes with only its built-in ones, whose jumps lead to the others.
fn tables(socket: &mut Socket, family: u8, wanted: Wanted) -> Result<BTreeMap<Name, NftTable>> {
    let (mut tables, mut objects) = (BTreeMap::<Name, NftTable>::new(), 0);
    read(socket, &request(GET_TABLE, DUMP, family, &[]), |table| {
        let (name, flags) = (table.require(TABLE)?, table.u32(TABLE_FLAGS).unwrap_or(0));
        objects += table.u32(TABLE_USE).unwrap_or(0) as usize;
        if flags & TABLE_IS_DORMANT == 0 && (wanted.table)(&c_string(name)) {
            tables.insert(c_bytes(name).into(), NftTable::default());
        }
        Ok(())
    })?;
    let mut requests = Vec::new();
    if is_worth_walking(objects) {
        for table in tables.keys() {
            for chain in chains_to_start_from(socket, family, table)? {
                requests.push(request(
                    GET_CHAIN,
                    ACK,
                    family,
                    &[(TABLE, table), (CHAIN_NAME, &chain)],
                ));
            }
        }
    } else {
        requests.push(request(GET_CHAIN, DUMP, family, &[]));
    }
    for request in requests {
        read(socket, &request, |chain| {
            let (owner, name) = (chain.require(TABLE)?, chain.require(CHAIN_NAME)?);
            if let Some(table) = tables.get_mut(c_bytes(owner)) {
                table.priority = table.priority.max(nat_priority(chain)?);
                if (wanted.chain)(&c_string(owner), &c_string(name)) {
                    table.chains.insert(c_bytes(name).into());
                }
            }
            Ok(())
        })?;
    }
    Ok(tables)
}

/// The kernel can list one table's rules, but not its chains. Each rule names its chain.
fn chains_to_start_from(socket: &mut Socket, family: u8, table: &[u8]) -> Result<BTreeSet<Name>> {
    if Table::NAMES.iter().any(|it| it.as_bytes() == table) {
        return Ok(Chain::BUILT_IN.map(Name::from).into());
    }
    let mut chains = BTreeSet::new();
    read(
        socket,
        &request(GET_RULE, DUMP, family, &[(TABLE, table)]),
        |rule| {
            chains.insert(c_bytes(rule.require(RULE_CHAIN)?).into());
            Ok(())
        },
    )?;
    Ok(chains)
}

/// `None` unless it is a nat chain on a hook.
fn nat_priority(chain: &Attributes) -> Result<Option<i32>> {
    const BEFORE_ROUTING: [i32; 2] = [libc::NF_INET_PRE_ROUTING, libc::NF_INET_LOCAL_OUT];
    let hook = chain.nested(CHAIN_HOOK)?;
    let number = |kind| hook.u32(kind).map(u32::cast_signed);
    let is_early = number(HOOK_NUMBER).is_some_and(|it| BEFORE_ROUTING.contains(&it));
    let priority = number(HOOK_PRIORITY).filter(|_| is_early).unwrap_or(NEVER);
    Ok((chain.get(CHAIN_TYPE).map(c_bytes) == Some(b"nat")).then_some(priority))
}

fn request(kind: u16, flags: u16, family: u8, names: &[(u16, &[u8])]) -> Requests {
    Requests::one(kind, flags, &[family, 0, 0, 0], |request| {
        for (attribute, name) in names {
            request.string(*attribute, name);
        }
    })
}

/// An object that is missing reads as empty.
fn read(
    socket: &mut Socket,
    request: &Requests,
    mut visit: impl FnMut(&Attributes) -> Result<()>,
) -> Result<()> {
    match socket.query(request, |payload| visit(&Attributes::of_message(payload)?)) {
        Err(error) if error_code(&error) == Some(libc::ENOENT) => Ok(()),
        other => other,
    }
}
