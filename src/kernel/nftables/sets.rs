//! Reading sets and verdict maps.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::register::Span;
use super::rule::{self, Content, Verdict};
use super::{DATA_VALUE, Ruleset, SUBSYSTEM, TableHeader, dump, family_of};
use crate::kernel::netlink::{Attributes, items};
use crate::kernel::{c_bytes, c_string, family_number};
use crate::model::{Family, OtherUser, Table, Target};

const GET_SET: u16 = SUBSYSTEM << 8 | 10;
const GET_ELEMENTS: u16 = SUBSYSTEM << 8 | 13;
const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const IS_ANONYMOUS: u32 = 1;
const HAS_INTERVALS: u32 = 4;
const IS_MAP: u32 = 8;
/// Its elements time out, or rules add them.
const IS_DYNAMIC: u32 = 0x30;
const SET_DATA_TYPE: u16 = 6;
const DATA_TYPE_VERDICT: u32 = 0xffff_ff00;
const ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_FLAGS: u16 = 3;
const ENDS_INTERVAL: u32 = 1;

pub struct Element<'a> {
    pub key: &'a [u8],
    /// Empty, unless it is a map of data.
    pub value: &'a [u8],
    /// In a verdict map.
    pub target: Target,
}

impl Ruleset {
    /// Call before `rules`, which needs to know where the table's verdict maps lead. In a
    /// firewall it reads the plain sets too, since a rule's test of one is unknown otherwise.
    pub fn read_maps(&mut self, table: &mut Table) -> Result<()> {
        let is_firewall =
            table.name == "filter" || table.is_inet || !Table::NAMES.contains(&&*table.name);
        let (family, mut found) = (family_of(table), Vec::new());
        self.read(
            &dump(GET_SET, family, &[table.name.as_bytes()]),
            |payload| {
                let set = Attributes::of_message(payload)?;
                let flags = set.u32(SET_FLAGS).unwrap_or(0);
                if set.u32(SET_DATA_TYPE) == Some(DATA_TYPE_VERDICT)
                    || is_firewall && flags & (IS_MAP | IS_DYNAMIC) == 0
                {
                    found.push((c_bytes(set.require(SET_NAME)?).to_vec(), flags));
                }
                Ok(())
            },
        )?;
        let mut maps = rule::Maps::new();
        for (name, flags) in found {
            let content = self.content(family, &table.name, &name, flags)?;
            if flags & (IS_MAP | IS_ANONYMOUS) == IS_MAP {
                table.other_users.push(OtherUser {
                    phrase: format!("the verdict map {}", c_string(&name)),
                    chains: content.chains.clone(),
                });
            }
            maps.insert(name, content);
        }
        self.maps.insert((family, table.name.clone()), maps);
        Ok(())
    }

    /// Visits the keys of a set or map. One that does not exist has none.
    pub fn keys(
        &mut self,
        table: &TableHeader,
        set: &str,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<()> {
        self.elements(
            family_number(table.family),
            &table.name,
            set.as_bytes(),
            |element| {
                element.nested(ELEMENT_KEY)?.get(DATA_VALUE).map(&mut visit);
                Ok(())
            },
        )
    }

    /// Visits a set or map. One that does not exist is empty.
    pub fn visit_set(
        &mut self,
        family: Family,
        table: &str,
        set: &str,
        mut visit: impl FnMut(Element),
    ) -> Result<()> {
        self.elements(family_number(family), table, set.as_bytes(), |element| {
            let data = element.nested(ELEMENT_DATA)?;
            visit(Element {
                key: element
                    .nested(ELEMENT_KEY)?
                    .get(DATA_VALUE)
                    .unwrap_or_default(),
                value: data.get(DATA_VALUE).unwrap_or_default(),
                target: rule::verdict(&data)?.0,
            });
            Ok(())
        })
    }

    /// The counter of each key, in a set that rules fill. One that grows meanwhile can list a key twice.
    pub fn packet_counts(
        &mut self,
        family: Family,
        table: &str,
        set: &str,
    ) -> Result<BTreeMap<Vec<u8>, u64>> {
        const ELEMENT_EXPRESSION: u16 = 7;
        const EXPRESSION_DATA: u16 = 2;
        const PACKETS: u16 = 2;
        let mut counts = BTreeMap::new();
        self.elements(family_number(family), table, set.as_bytes(), |element| {
            let key = element.nested(ELEMENT_KEY)?.require(DATA_VALUE)?;
            let counter = element
                .nested(ELEMENT_EXPRESSION)?
                .nested(EXPRESSION_DATA)?;
            let packets = counter
                .array(PACKETS)
                .context("an element has no counter")?;
            counts.insert(key.to_vec(), u64::from_be_bytes(packets));
            Ok(())
        })?;
        Ok(counts)
    }

    pub(super) fn content(
        &mut self,
        family: u8,
        table: &str,
        set: &[u8],
        flags: u32,
    ) -> Result<Content> {
        let (mut chains, mut ends) = (Vec::new(), Vec::new());
        let mut starts: Vec<Option<(Span, Verdict)>> = Vec::new();
        self.elements(family, table, set, |element| {
            let key = rule::key(element, ELEMENT_KEY);
            let verdict = rule::verdict(&element.nested(ELEMENT_DATA)?)?;
            if let (Target::Chain(chain), _) = &verdict {
                chains.push(chain.clone());
            }
            match element.u32(ELEMENT_FLAGS).unwrap_or(0) & ENDS_INTERVAL {
                0 => starts.push(key.map(|key| (key, verdict))),
                _ => ends.extend(key.map(|key| key.first)),
            }
            Ok(())
        })?;
        let mut elements: Option<Vec<_>> = starts.into_iter().collect();
        // An interval is stored as its first key, and as the key after its last.
        ends.sort_unstable();
        for (span, _) in elements
            .iter_mut()
            .flatten()
            .filter(|_| flags & HAS_INTERVALS != 0)
        {
            let end = ends.get(ends.partition_point(|end| *end <= span.first));
            span.last = end.map_or(span.largest_key(), |end| end - 1);
        }
        Ok(Content { chains, elements })
    }

    fn elements(
        &mut self,
        family: u8,
        table: &str,
        set: &[u8],
        mut visit: impl FnMut(&Attributes) -> Result<()>,
    ) -> Result<()> {
        self.read(
            &dump(GET_ELEMENTS, family, &[table.as_bytes(), set]),
            |payload| {
                items(Attributes::of_message(payload)?.get(ELEMENTS))?
                    .try_for_each(|element| visit(&Attributes::parse(element)?))
            },
        )
    }
}
