//! Keeping network policies in force while Felix restarts with other rules.
//!
//! Felix marks each packet that it allows. So a table behind its chains drops the first packets of
//! the pods' connections that have no such mark, and their senders try again. While Felix's rules
//! fit the node, the table drops nothing, and after its deadline it never does.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::observe;
use crate::kernel::nftables::Ruleset;
use crate::kernel::own_table::{self, Action, Chain, Hook, Table, Test, state};
use crate::model::Family;
use crate::network_plugins::felix::Signs;
use crate::ownership::catalog::OWN_TABLES;
use crate::rollout::hold::Gaps;

const NAME: &str = OWN_TABLES[5];
/// After every filter, and ahead of IPVS.
const AFTER_FELIX: i32 = 40;

/// From how the names of the pods' devices begin.
type Way = fn(&str) -> Vec<Test>;

/// Takes the place of an earlier one.
pub fn begin(signs: &Signs, gaps: Gaps, longest: Duration) -> Result<()> {
    let deadline = SystemTime::now() + longest;
    let addresses = observe::addresses()?.into_iter();
    for family in BTreeSet::from_iter(addresses.map(|it| Family::of(it.net.addr()))) {
        own_table::write(&table(family, signs, gaps, deadline))
            .with_context(|| format!("cannot write table {family} {NAME}"))?;
    }
    Ok(())
}

/// Whether there was one.
pub fn end() -> Result<bool> {
    let own = families()?;
    own.iter().try_for_each(|it| own_table::delete(*it, NAME))?;
    Ok(!own.is_empty())
}

/// Also if that cannot be told.
pub fn is_there() -> bool {
    !families().is_ok_and(|it| it.is_empty())
}

fn families() -> Result<Vec<Family>> {
    let tables = Ruleset::open()?.map(|mut it| it.tables()).transpose()?;
    let own = tables.into_iter().flatten().filter(|it| it.name == NAME);
    Ok(own.map(|it| it.family).collect())
}

fn table(family: Family, signs: &Signs, gaps: Gaps, deadline: SystemTime) -> Table {
    let chain = |hook, marks, ways: &[Way]| {
        let unjudged = [
            Test::State(state::NEW),
            Test::Unmarked(marks),
            Test::Before(deadline),
        ];
        let tests = ways
            .iter()
            .flat_map(|way| signs.devices.iter().map(|it| way(it)));
        Chain {
            hook,
            priority: AFTER_FELIX,
            rules: Vec::from_iter(tests.map(|own| ([&unjudged[..], &own].concat(), Action::Drop))),
        }
    };
    let from_a_pod: Way = |it| vec![Test::in_by(it)];
    let to_a_pod: Way = |it| vec![Test::out_by(it)];
    let mut chains = Vec::new();
    if gaps.no_rules {
        chains.extend([
            chain(Hook::Forward, signs.allowed(), &[from_a_pod, to_a_pod]),
            chain(Hook::Input, signs.allowed_or_deferred(), &[from_a_pod]),
        ]);
    }
    if gaps.through_ipvs {
        // What IPVS passes on leaves as if it were the host's own, which no policy concerns.
        let through_ipvs: Way = |it| vec![Test::out_by(it), Test::FromElsewhere];
        let mut output = chain(Hook::Output, signs.allowed(), &[through_ipvs]);
        // A transparent proxy on the host sends from other addresses too.
        output
            .rules
            .insert(0, (vec![Test::FromAProgram], Action::Return));
        chains.push(output);
    }
    Table {
        family,
        name: NAME.into(),
        sets: Vec::new(),
        chains,
    }
}
