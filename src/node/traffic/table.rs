//! The nftables table that counts a node's connections to Services. Its rules only count.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::{SysconfVar, sysconf};

use crate::kernel::nftables::Ruleset;
use crate::kernel::own_table::Field::{self, *};
use crate::kernel::own_table::Test::{
    Assured, Continues, First, HopLimitNear, In, NotIn, NotSynAck, State, Tcp, Unbound,
};
use crate::kernel::own_table::{self, Action, Chain, Hook, Key, Set, Table, Test, state};
use crate::kernel::{ip_at, modules};
use crate::model::{Family, Frontend, Portal};
use crate::node::other_nat::AHEAD_OF_KUBE_PROXY;
use crate::node::probe::HOP_LIMIT;
use crate::node::retry::while_busy;
use crate::ownership::frontends;
use crate::rollout::traffic::{Heard, Source, Tally};

pub const NAME: &str = "unproxy-traffic";

const PATIENCE: Duration = Duration::from_secs(30);
/// From this Linux on, a lookup updates the counter of the element that it finds.
const LOOKUPS_COUNT: (u32, u32) = (5, 7);
const AFTER_CONNTRACK: i32 = -199;
/// But ahead of the rule for the UDP sockets that a purge has kept.
const AFTER_OTHERS_NAT: i32 = 199;
/// An answer has passed the firewall by then, and has the Service's address again.
const LAST: i32 = 300;

const TO_SERVICE: &[Field] = &[DestinationAddress, Protocol, DestinationPort];
const FROM_SERVICE: &[Field] = &[SourceAddress, Protocol, SourcePort];
const CLIENT_TO_SERVICE: &[Field] = &[SourceAddress, DestinationAddress, Protocol, DestinationPort];
const SERVICE_TO_CLIENT: &[Field] = &[DestinationAddress, SourceAddress, Protocol, SourcePort];

const SERVICES: Set = set("services", TO_SERVICE);

/// A packet counts in the first of these sets that has room for it, so each is less exact than the last.
const OPENED: &[Set] = &[
    set("opened", CLIENT_TO_SERVICE),
    set("opened-unnamed", TO_SERVICE),
    set("opened-rest", &[Protocol]),
];
const ANSWERS: &[Set] = &[
    set("answers", SERVICE_TO_CLIENT),
    set("answers-unnamed", FROM_SERVICE),
    set("answers-rest", &[Protocol]),
];
const REACHED: &[Set] = &[
    set("reached", CLIENT_TO_SERVICE),
    set("reached-unnamed", TO_SERVICE),
];
const UNTRANSLATED: &[Set] = &[set("untranslated", TO_SERVICE)];

const fn set(name: &'static str, fields: &'static [Field]) -> Set {
    Set { name, fields }
}

/// Every count starts from zero.
pub fn write(portals: &BTreeSet<Portal>) -> Result<()> {
    let room = room()?;
    for family in Family::BOTH {
        let own = portals.iter().filter(|it| Family::of(it.address) == family);
        let keys = Vec::from_iter(own.copied().map(Key::of_portal));
        if !keys.is_empty() {
            own_table::write(&table(family, keys, room))
                .with_context(|| format!("cannot write table {family} {NAME}"))?;
        }
    }
    Ok(())
}

/// The families that have one. Asking loads no module.
pub fn find() -> Result<Vec<Family>> {
    let all = while_busy(PATIENCE, || {
        Ruleset::open()?.map(|mut it| it.tables()).transpose()
    })?;
    let own = all.into_iter().flatten().filter(|it| it.name == NAME);
    Ok(own.map(|it| it.family).collect())
}

pub fn delete(family: Family) -> Result<()> {
    own_table::delete(family, NAME).with_context(|| format!("cannot delete table {family} {NAME}"))
}

/// What a connection counts in later is read later, so that none seems to have stopped half way.
pub fn read(source_of: impl Fn(IpAddr) -> Source) -> Result<Heard> {
    let read_all = || {
        let mut ruleset = Ruleset::open()?.context("nftables has gone")?;
        let mut tally = |sets| read_tally(&mut ruleset, sets, &source_of);
        Ok(Heard {
            opened: tally(OPENED)?,
            reached: tally(REACHED)?,
            untranslated: tally(UNTRANSLATED)?,
            answers: tally(ANSWERS)?,
            ..Heard::default()
        })
    };
    while_busy(PATIENCE, read_all).with_context(|| format!("cannot read the table {NAME}"))
}

fn read_tally(
    ruleset: &mut Ruleset,
    sets: &[Set],
    source_of: impl Fn(IpAddr) -> Source,
) -> Result<Tally> {
    let mut tally = Tally::default();
    for family in Family::BOTH {
        for set in sets {
            let client_length = match set.fields.len() == CLIENT_TO_SERVICE.len() {
                true if family == Family::Ip => 4,
                true => 16,
                false => 0,
            };
            for (key, packets) in ruleset.packet_counts(family, NAME, set.name)? {
                let (client, service) = key.split_at(client_length.min(key.len()));
                let source = ip_at(family, client).map_or(Source::Unnamed, &source_of);
                match frontends::of_map_key(family, service) {
                    // An element is there a moment before its first packet is counted.
                    _ if packets == 0 => {}
                    Some(Frontend::Portal(portal)) => tally.add(portal, source, packets),
                    _ => tally.rest += packets,
                }
            }
        }
    }
    Ok(tally)
}

/// How many elements a set may have. Each takes 16 bytes for each CPU.
fn room() -> Result<u32> {
    const COUNTERS: u32 = 1 << 17;
    let cpus = sysconf(SysconfVar::_NPROCESSORS_CONF)?.unwrap_or(1);
    Ok((COUNTERS / u32::try_from(cpus)?).min(4096))
}

fn table(family: Family, services: Vec<Key>, room: u32) -> Table {
    let rules = |passed_over: &[&[Test]], service, condition: &[Test], sets: &[Set]| {
        let mut returns = Vec::from_iter(passed_over.iter().map(|it| it.to_vec()));
        // Finding a key counts the packet too, so a client that is listed needs only this lookup.
        if modules::is_at_least(LOOKUPS_COUNT) {
            returns.push([condition, &[In(sets[0])]].concat());
        }
        returns.push(vec![NotIn(set(SERVICES.name, service))]);
        let returns = returns.into_iter().map(|it| (it, Action::Return));
        let count = |&set| (condition.to_vec(), Action::Count { set, room });
        Vec::from_iter(returns.chain(sets.iter().map(count)))
    };
    let (midstream, probe): (&[_], &[_]) = (&[Tcp, Continues], &[HopLimitNear(HOP_LIMIT)]);
    // The first rule of each chain ends it for nearly all packets.
    let not_opening = [&[State(state::ESTABLISHED)], midstream, probe];
    let opened = rules(&not_opening, TO_SERVICE, &[First], OPENED);
    let in_nat = |sets| rules(&[midstream, probe], TO_SERVICE, &[Unbound], sets);
    let answers = rules(&[&[Assured], &[Tcp, NotSynAck]], FROM_SERVICE, &[], ANSWERS);
    let (early, late) = (
        [Hook::Prerouting, Hook::Output],
        [Hook::Input, Hook::Postrouting],
    );
    let places = [
        (early, AFTER_CONNTRACK, opened),
        (early, AHEAD_OF_KUBE_PROXY, in_nat(REACHED)),
        (early, AFTER_OTHERS_NAT, in_nat(UNTRANSLATED)),
        (late, LAST, answers),
    ];
    let chains = places.into_iter().flat_map(|(hooks, priority, rules)| {
        hooks.map(|hook| Chain {
            hook,
            priority,
            rules: rules.clone(),
        })
    });
    let counting = [OPENED, ANSWERS, REACHED, UNTRANSLATED].concat();
    let counting = counting.into_iter().map(|it| (it, Vec::new()));
    Table {
        family,
        name: NAME.into(),
        sets: counting.chain([(SERVICES, services)]).collect(),
        chains: chains.collect(),
    }
}
