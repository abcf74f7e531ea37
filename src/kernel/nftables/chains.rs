//! Finding the chains of tables.
//!
//! The kernel lists only a whole family's chains, and takes quadratic time for it. Asking for one
//! chain by name is a hash lookup. So a large table is walked along its jumps, and its count of
//! objects shows whether that found everything. Only what is then missing needs the listing.

use std::collections::HashMap;

use anyhow::{Result, bail};

use super::{
    CHAIN_NAME, Hints, Missed, Ruleset, SUBSYSTEM, TABLE, dump, family_of, is_worth_walking,
};
use crate::kernel::netlink::{ACK, Attributes, Requests, Socket};
use crate::kernel::{c_bytes, c_string};
use crate::model::{Chain, Table};

const GET_CHAIN: u16 = SUBSYSTEM << 8 | 4;
const CHAIN_HANDLE: u16 = 2;
const CHAIN_HOOK: u16 = 4;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const PREROUTING_HOOK: u32 = 0;
const INPUT_HOOK: u32 = 1;
const NAT_PRIORITY: i32 = -100;
const CHAIN_POLICY: u16 = 5;
const POLICY_DROP: u32 = 0;
/// Room for deleting millions of chains.
const ANY_TRANSACTION: usize = 1 << 28;

/// What is known of one table's chains so far.
#[derive(Default)]
pub(super) struct Found {
    /// The names that the walk met, each with its turn.
    pub walked: HashMap<String, usize>,
    /// The chains that the kernel described, with their handles, which rise in a listing's order.
    pub placed: Vec<(u64, Chain)>,
}

impl Found {
    fn into_chains(mut self) -> Vec<Chain> {
        self.placed.sort_by_key(|(handle, _)| *handle);
        let mut chains: Vec<_> = self.placed.into_iter().map(|(_, chain)| chain).collect();
        let mut names = vec![None; self.walked.len()];
        for chain in &chains {
            self.walked.remove(&chain.name);
        }
        for (name, order) in self.walked {
            names[order] = Some(name);
        }
        chains.reserve_exact(names.len());
        // What a rule jumps to exists, and is no base chain.
        chains.extend(names.into_iter().flatten().map(|name| Chain {
            name,
            ..Chain::default()
        }));
        chains
    }
}

impl Ruleset {
    /// Fills in the chains, without their rules, of tables of one family. Those that a walk finds
    /// with less than `Interest::All` come last.
    pub fn read_chains(&mut self, tables: &mut [Table], hints: Option<&Hints>) -> Result<()> {
        let mut found = Vec::new();
        let missed = hints.map_or(Missed::Listed, |it| it.missed);
        for table in tables.iter_mut() {
            let own = match hints {
                Some(hints) => self.walk(table, hints)?,
                None => Found::default(),
            };
            if missed == Missed::Counted && is_worth_walking(own.walked.len()) {
                table.unlisted = self.objects_in(table).saturating_sub(own.walked.len());
            }
            found.push(own);
        }
        // A count includes what another's open transaction adds or deletes. If that is committed,
        // the generation tells. If not, the kernel still refuses to delete a chain that is in use.
        let missing = hints.and_then(|_| {
            let of_table = |(table, found): (&Table, &Found)| {
                self.objects_in(table)
                    .checked_sub(found.walked.len() + table.unlisted)
            };
            tables.iter().zip(&found).map(of_table).sum()
        });
        let is_whole = tables.is_empty() || missing == Some(0);
        let is_partial = !is_whole
            && missed == Missed::Left
            && self.socket.make_room(ANY_TRANSACTION)? >= ANY_TRANSACTION;
        if !is_whole && !is_partial {
            self.list(tables, &mut found, missing)?;
        }
        for (table, found) in tables.iter_mut().zip(found) {
            table.chains = found.into_chains();
            table.is_partial = is_partial;
        }
        Ok(())
    }

    /// Adds the chains that no walk found, and stops once they are as many as are `missing`.
    fn list(
        &mut self,
        tables: &[Table],
        found: &mut [Found],
        mut missing: Option<usize>,
    ) -> Result<()> {
        let request = dump(GET_CHAIN, family_of(&tables[0]), &[]);
        let outcome = self.socket.query(&request, |payload| {
            let message = Attributes::of_message(payload)?;
            let owner = c_bytes(message.require(TABLE)?);
            let is_wanted = |table: &Table| table.name.as_bytes() == owner && table.unlisted == 0;
            let Some(table) = tables.iter().position(is_wanted) else {
                return Ok(());
            };
            let real_name = c_bytes(message.require(CHAIN_NAME)?);
            match str::from_utf8(real_name) {
                Ok(name) if found[table].walked.contains_key(name) => return Ok(()),
                Ok(_) => {}
                Err(_) => drop(self.odd_names.insert(c_string(real_name), real_name.into())),
            }
            found[table].placed.push(decode(&message)?);
            missing = missing.map(|count| count - 1);
            if missing == Some(0) {
                bail!("the rest is known");
            }
            Ok(())
        });
        if missing == Some(0) {
            // Only closing its socket ends a listing.
            self.socket = Socket::netfilter()?;
            return Ok(());
        }
        outcome
    }

    /// With its handle.
    pub fn chain(&mut self, table: &Table, name: &str) -> Result<Option<(u64, Chain)>> {
        let request = Requests::one(GET_CHAIN, ACK, &[family_of(table), 0, 0, 0], |request| {
            request.string(TABLE, &table.name);
            request.string(CHAIN_NAME, name);
        });
        let mut found = None;
        self.read(&request, |payload| {
            found = Some(decode(&Attributes::of_message(payload)?)?);
            Ok(())
        })?;
        Ok(found)
    }

    /// Of a table that `tables` has listed.
    pub(super) fn objects_in(&self, table: &Table) -> usize {
        self.objects[&(family_of(table), table.name.clone())]
    }

    /// How many chains, sets and other named objects the family of `table` holds.
    pub fn objects_beside(&self, table: &Table) -> usize {
        let of_family = self.objects.iter().filter(|it| it.0.0 == family_of(table));
        of_family.map(|(_, count)| count).sum()
    }
}

fn decode(message: &Attributes) -> Result<(u64, Chain)> {
    let hook = message.get(CHAIN_HOOK).map(Attributes::parse).transpose()?;
    let priority_on = |number| {
        let hook = hook
            .as_ref()
            .filter(|it| it.u32(HOOK_NUMBER) == Some(number));
        hook?.array(HOOK_PRIORITY).map(i32::from_be_bytes)
    };
    let chain = Chain {
        name: c_string(message.require(CHAIN_NAME)?),
        is_base: hook.is_some(),
        drops_by_policy: message.u32(CHAIN_POLICY) == Some(POLICY_DROP),
        input_priority: priority_on(INPUT_HOOK),
        precedes_nat: priority_on(PREROUTING_HOOK).is_some_and(|it| it < NAT_PRIORITY),
        rules: None,
    };
    let handle = message.array(CHAIN_HANDLE).map_or(0, u64::from_be_bytes);
    Ok((handle, chain))
}
