//! Following the jumps of a table, one chain by name at a time.

use std::collections::hash_map::Entry;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::Result;

use super::chains::Found;
use super::{GET_RULE, Ruleset, dump, family_of, rule};
use crate::kernel::modules;
use crate::kernel::netlink::Socket;
use crate::model::Table;

/// Guesses that make a walk quick. Wrong ones cost only time.
pub struct Hints<'a> {
    /// Chains that may exist though nothing jumps to them.
    pub starts: &'a [&'a str],
    pub interest: fn(&str) -> Interest,
    pub missed: Missed,
}

/// What becomes of the chains that a walk misses.
#[derive(Clone, Copy, PartialEq)]
pub enum Missed {
    Listed,
    /// The caller can do without them, if its deletes take one transaction.
    Left,
    /// Only counted in a table where the walk has found very many, and listed in the others.
    Counted,
}

/// How much to ask about a chain.
#[derive(Clone, Copy)]
pub enum Interest {
    /// Its hook and its rules, which are kept for `Ruleset::rules`. For any that may be a start.
    All,
    Jumps,
    /// It is expected to jump to no chain that is not found otherwise.
    Name,
}

/// For a family with this many chains and sets. With fewer, the kernel's listing is as quick.
pub fn is_worth_walking(objects: usize) -> bool {
    // Older kernels pass all chains to find one chain's rules.
    objects >= 30_000 && modules::is_at_least((5, 0))
}

impl Ruleset {
    pub(super) fn walk(&mut self, table: &Table, hints: &Hints) -> Result<Found> {
        let (mut found, mut met) = (Found::default(), Vec::new());
        found.walked.reserve(self.objects_in(table));
        for name in hints.starts {
            met.extend(self.chain(table, name)?.map(|(_, chain)| chain.name));
        }
        while !met.is_empty() {
            met = self.follow(table, hints, met, &mut found)?;
        }
        Ok(found)
    }

    /// Reads those of the chains that are new, and returns the targets that it has not followed.
    /// While this thread reads a long chain, a second one reads the many that it jumps to.
    fn follow(
        &mut self,
        table: &Table,
        hints: &Hints,
        met: Vec<String>,
        found: &mut Found,
    ) -> Result<Vec<String>> {
        let (sender, receiver) = mpsc::channel();
        let queue = Mutex::new(receiver);
        thread::scope(|scope| {
            let help = || targets(&mut Socket::netfilter()?, table, &queue);
            let helper = thread::Builder::new().spawn_scoped(scope, help)?;
            let mut meet = |name: String, to_read: &mut Vec<String>| {
                let turn = found.walked.len();
                if let Entry::Vacant(new) = found.walked.entry(name) {
                    match (hints.interest)(new.key()) {
                        Interest::All => to_read.push(new.key().clone()),
                        Interest::Jumps => drop(sender.send(new.key().clone())),
                        Interest::Name => {}
                    }
                    new.insert(turn);
                }
            };
            let mut to_read = Vec::new();
            met.into_iter().for_each(|name| meet(name, &mut to_read));
            while let Some(name) = to_read.pop() {
                found.placed.extend(self.chain(table, &name)?);
                let mut payloads = Vec::new();
                let request = dump(GET_RULE, family_of(table), &names(table, &name));
                self.socket.query(&request, |payload| {
                    if let Some(target) = rule::jump(payload) {
                        meet(target.to_owned(), &mut to_read);
                    }
                    payloads.push(payload.to_vec());
                    Ok(())
                })?;
                let key = (family_of(table), table.name.clone(), name);
                self.walked_rules.insert(key, payloads);
            }
            drop(sender);
            let own = targets(&mut self.socket, table, &queue)?;
            let mut met = helper.join().expect("reading rules does not panic")?;
            met.extend(own);
            Ok(met)
        })
    }
}

/// Where the chains in the queue jump to. Returns once the queue is empty and closed.
fn targets(
    socket: &mut Socket,
    table: &Table,
    queue: &Mutex<Receiver<String>>,
) -> Result<Vec<String>> {
    let (next, mut met) = (|| queue.lock().ok()?.recv().ok(), Vec::new());
    while let Some(name) = next() {
        let request = dump(GET_RULE, family_of(table), &names(table, &name));
        socket.query(&request, |payload| {
            met.extend(rule::jump(payload).map(str::to_owned));
            Ok(())
        })?;
    }
    Ok(met)
}

fn names<'a>(table: &'a Table, chain: &'a str) -> [&'a [u8]; 2] {
    [table.name.as_bytes(), chain.as_bytes()]
}
