//! A legacy table as the kernel hands it out: one run of entries that jump by byte offset.
//!
//! A user chain is an ERROR entry with its name, its rules, and a RETURN. A built-in chain starts
//! at its hook's offset and ends in its policy. A last ERROR entry closes the table.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::entry::{Entry, VERDICT_ACCEPT, VERDICT_DROP, VERDICT_RETURN};
use crate::kernel::{SetNames, c_string};
use crate::model::{Chain, Family, Rule, Target};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hooks {
    /// A bit for each built-in chain that the table has.
    pub mask: u32,
    pub starts: [u32; 5],
    pub policies: [u32; 5],
}

impl Hooks {
    fn present(&self) -> impl Iterator<Item = usize> + use<> {
        let mask = self.mask;
        (0..5).filter(move |hook| mask >> hook & 1 == 1)
    }
}

pub struct Blob {
    family: Family,
    hooks: Hooks,
    /// The entries start at `base`, so that the kernel's buffer need not be copied.
    buffer: Vec<u8>,
    base: usize,
    /// Where each entry starts, and then where the last one ends.
    offsets: Vec<u32>,
    chains: Vec<Span>,
}

struct Span {
    hook: Option<usize>,
    /// Entry numbers. The name comes just before, and the RETURN or policy just after.
    rules: Range<usize>,
}

/// A table with some entries left out or added.
pub struct Rewritten {
    pub hooks: Hooks,
    pub entries: Vec<u8>,
    /// The old number of each entry that is not new.
    pub old_numbers: Vec<Option<usize>>,
}

impl Blob {
    pub fn parse(family: Family, hooks: Hooks, buffer: Vec<u8>, base: usize) -> Result<Self> {
        let bytes = buffer.get(base..).context("the table is cut short")?;
        let (mut offsets, mut chains) = (Vec::new(), Vec::<Span>::new());
        let mut offset = 0;
        while offset < bytes.len() {
            let entry = Entry::parse(family, &bytes[offset..])
                .with_context(|| format!("a malformed entry at offset {offset}"))?;
            let number = offsets.len();
            let hook = hooks
                .present()
                .find(|hook| hooks.starts[*hook] as usize == offset);
            if hook.is_some() || entry.chain_name().is_some() {
                if let Some(previous) = chains.last_mut() {
                    ensure!(previous.rules.start < number, "a chain without an end");
                    previous.rules.end = number - 1;
                }
                let first = number + usize::from(hook.is_none());
                chains.push(Span {
                    hook,
                    rules: first..first,
                });
            }
            ensure!(!chains.is_empty(), "a rule outside any chain");
            offsets.push(u32::try_from(offset)?);
            offset += entry.bytes.len();
        }
        let closing = chains
            .pop()
            .filter(|span| span.rules.start == offsets.len());
        ensure!(closing.is_some(), "the table lacks its closing entry");
        offsets.push(u32::try_from(offset)?);
        for hook in hooks.present() {
            let chain = chains.iter().find(|span| span.hook == Some(hook));
            let policy = chain.map(|span| offsets[span.rules.end]);
            ensure!(
                policy == Some(hooks.policies[hook]),
                "a built-in chain lacks its policy"
            );
        }
        Ok(Self {
            family,
            hooks,
            buffer,
            base,
            offsets,
            chains,
        })
    }

    pub fn as_read(&self) -> (&Hooks, &[u8]) {
        (&self.hooks, &self.buffer[self.base..])
    }

    pub fn entry_count(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Without their rules. A chain's position here is its number in the other methods.
    pub fn chains(&self) -> Vec<Chain> {
        const PREROUTING_HOOK: usize = 0;
        const INPUT_HOOK: usize = 1;
        let chain = |span: &Span| Chain {
            name: self.name(span),
            is_base: span.hook.is_some(),
            drops_by_policy: span.hook.is_some()
                && self.entry(span.rules.end).verdict() == Some(VERDICT_DROP),
            input_priority: (span.hook == Some(INPUT_HOOK)).then_some(0),
            // Those of raw and mangle do. That of nat can drop nothing.
            precedes_nat: span.hook == Some(PREROUTING_HOOK),
            rules: None,
        };
        self.chains.iter().map(chain).collect()
    }

    pub fn rules(&self, chain: usize, sets: &SetNames) -> Result<Vec<Rule>> {
        let decode = |number| {
            let entry = self.entry(number);
            let mut rule = entry
                .decode(sets)
                .context("a rule with a malformed match")?;
            rule.id = number as u64;
            match entry.verdict() {
                Some(VERDICT_ACCEPT) => rule.target = Target::Accept,
                Some(VERDICT_DROP) => rule.target = Target::Refuse,
                Some(VERDICT_RETURN) => rule.target = Target::Return,
                _ => {}
            }
            if let Some(chain) = self.jump(number)? {
                rule.target = Target::Chain(self.name(&self.chains[chain]));
            }
            Ok(rule)
        };
        self.chains[chain].rules.clone().map(decode).collect()
    }

    /// Leaves out these user chains, and the rules with these ids. Of the other entries, only
    /// the offsets that they jump to change.
    pub fn without(&self, chains: &[usize], rules: &[u64]) -> Result<Rewritten> {
        let mut goes = vec![false; self.entry_count()];
        for span in chains.iter().map(|chain| &self.chains[*chain]) {
            ensure!(span.hook.is_none(), "a built-in chain cannot be deleted");
            goes[span.rules.start - 1..=span.rules.end].fill(true);
        }
        rules.iter().for_each(|id| goes[*id as usize] = true);
        self.rewritten(&goes, &[], &[])
    }

    /// Puts a RETURN with this comment first in each of these user chains.
    pub fn with_returns(&self, chains: &[usize], comment: &str) -> Result<Rewritten> {
        let firsts: Vec<_> = chains
            .iter()
            .map(|it| self.chains[*it].rules.start)
            .collect();
        let added = Entry::commented_return(self.family, comment);
        self.rewritten(&vec![false; self.entry_count()], &firsts, &added)
    }

    /// `added` comes before each entry in `places`, and takes the jumps to it.
    fn rewritten(&self, goes: &[bool], places: &[usize], added: &[u8]) -> Result<Rewritten> {
        // An entry that goes maps to the next survivor, which is where a jump to it must land.
        let mut moved = Vec::with_capacity(self.offsets.len());
        let mut length = 0;
        for (number, bounds) in self.offsets.windows(2).enumerate() {
            moved.push(length);
            length += if goes[number] {
                0
            } else {
                bounds[1] - bounds[0]
            };
            length += u32::from(places.contains(&number)) * added.len() as u32;
        }
        moved.push(length);

        let mut old_numbers = Vec::new();
        let mut entries = Vec::with_capacity(length as usize);
        for number in (0..goes.len()).filter(|number| !goes[*number]) {
            if places.contains(&number) {
                entries.extend_from_slice(added);
                old_numbers.push(None);
            }
            old_numbers.push(Some(number));
            let (entry, start) = (self.entry(number), entries.len());
            entries.extend_from_slice(entry.bytes);
            if entry.verdict().is_some_and(|verdict| verdict >= 0) {
                let mut next = number + 1;
                if let Some(span) = self.jump(number)?.map(|chain| &self.chains[chain]) {
                    ensure!(
                        !goes[span.rules.end],
                        "a rule still jumps to {}",
                        self.name(span)
                    );
                    next = span.rules.start;
                }
                let verdict = start + entry.verdict_offset();
                entries[verdict..verdict + 4].copy_from_slice(&moved[next].to_ne_bytes());
            }
        }

        let mut hooks = self.hooks.clone();
        for span in &self.chains {
            if let Some(hook) = span.hook {
                hooks.starts[hook] = moved[span.rules.start];
                hooks.policies[hook] = moved[span.rules.end];
            }
        }
        Ok(Rewritten {
            hooks,
            entries,
            old_numbers,
        })
    }

    fn entry(&self, number: usize) -> Entry<'_> {
        let start = self.base + self.offsets[number] as usize;
        Entry::parse(self.family, &self.buffer[start..]).expect("checked when the table was parsed")
    }

    fn name(&self, span: &Span) -> String {
        match span.hook {
            Some(hook) => Chain::BUILT_IN[hook].to_owned(),
            None => c_string(
                self.entry(span.rules.start - 1)
                    .chain_name()
                    .unwrap_or_default(),
            ),
        }
    }

    /// The chain that an entry jumps to. A rule with no target "jumps" to the next entry.
    fn jump(&self, number: usize) -> Result<Option<usize>> {
        let offset = self
            .entry(number)
            .verdict()
            .and_then(|verdict| u32::try_from(verdict).ok());
        let Some(offset) = offset.filter(|offset| *offset != self.offsets[number + 1]) else {
            return Ok(None);
        };
        let chain = self
            .chains
            .binary_search_by_key(&offset, |span| self.offsets[span.rules.start]);
        chain
            .ok()
            .map(Some)
            .context("a rule jumps into the middle of a chain")
    }
}
