//! Waiting for Calico's Felix, which restarts with other rules when kube-proxy's mode changes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::observe::has_native_table;
use super::retry::{PATIENCE, poll, while_busy};
use super::{carry, nft_chains};
use crate::kernel::link::Links;
use crate::kernel::nftables::Ruleset;
use crate::kernel::process;
use crate::kernel::xtables::{self, LegacyTable};
use crate::model::{Backend, Chain, Family, Table};
use crate::network_plugins::felix;
use crate::ownership::catalog;

const NATIVE_TABLE: &str = "calico";
/// In its own table, these have a prefix. The eBPF data plane has neither.
const FORWARD_CHAIN: &str = "cali-FORWARD";
const IPVS_CHAIN: &str = "cali-forward-check";
const PROGRAMS: [&str; 3] = ["calico-node", "calico-felix", "calico"];
/// Longer without a process, and the chains are what an uninstalled Calico left.
const LONGEST_RESTART: Duration = Duration::from_secs(5);
/// It may take 15 s to notice a change, and must then read the whole cluster again.
pub const LEAST_PATIENCE: Duration = Duration::from_secs(120);
/// A Felix that is starting just as the device goes never notices, and keeps that support. It harms
/// no other mode, so its end is awaited only briefly, and fails no node.
const HARMLESS_WAIT: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub type Wait = fn(Expected, patience: Duration) -> Result<Option<String>>;

/// Where Felix is to have its rules.
#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    Anywhere,
    LikeKubeProxy,
    In(felix::Backend),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pending {
    Backend,
    IpvsOn,
    IpvsOff,
}

/// Felix's IPv4 rules in one table.
#[derive(Clone, Copy, Debug)]
struct Rules {
    is_native: bool,
    supports_ipvs: bool,
}

/// What Felix goes by.
#[derive(Clone, Copy, Debug)]
struct Wanted {
    /// `None` where its backend is fixed.
    is_native: Option<bool>,
    supports_ipvs: bool,
}

/// Felix turns its IPVS support on when kube-proxy's device appears, and until then misapplies
/// network policies to what IPVS serves. The support harms no other mode, so the device goes first.
pub fn prepare_for_ipvs(expected: Expected, patience: Duration) -> Result<Option<String>> {
    if !has_rules()? || !is_running()? {
        return Ok(None);
    }
    let links = Links::open()?;
    let failed = || format!("cannot add {} ahead of kube-proxy", catalog::IPVS_LINK);
    links.add_dummy(catalog::IPVS_LINK).with_context(failed)?;
    let device = links.find(catalog::IPVS_LINK)?.with_context(failed)?;
    // Felix takes each local route on another device for an address of the host, and applies no
    // pod's ingress policy to what IPVS serves there.
    carry::replace_routes(&links, device)?;
    settle(expected, patience)
}

/// Returns once Felix's rules fit what kube-proxy has on the node now, or with what is amiss.
pub fn settle(expected: Expected, patience: Duration) -> Result<Option<String>> {
    let patience = patience.max(LEAST_PATIENCE);
    let (start, mut last_seen) = (Instant::now(), Instant::now());
    let look = || -> Result<_> {
        let wanted = Wanted {
            is_native: match expected {
                Expected::Anywhere => None,
                Expected::LikeKubeProxy => Some(while_busy(patience, has_native_table)?),
                Expected::In(backend) => Some(backend == felix::Backend::Nftables),
            },
            supports_ipvs: sees_ipvs()?,
        };
        let found = while_busy(patience, rules).context("cannot read Calico's chains")?;
        // In a move there is a moment with no rules.
        let is_between = found.is_empty() && expected != Expected::Anywhere && is_running()?;
        let Some(pending) = pending(&found, wanted).or(is_between.then_some(Pending::Backend))
        else {
            return Ok(None);
        };
        if is_running()? {
            last_seen = Instant::now();
        }
        let is_harmless = pending == Pending::IpvsOff && start.elapsed() >= HARMLESS_WAIT;
        Ok((!is_harmless && last_seen.elapsed() < LONGEST_RESTART).then_some(pending))
    };
    let undone = match poll(patience, LONGEST_PAUSE, look, |it| {
        !matches!(it, Ok(Some(_)))
    })? {
        None => return Ok(None),
        Some(Pending::Backend) => "moved its rules to kube-proxy's backend",
        Some(Pending::IpvsOn) => "turned its support for IPVS on",
        Some(Pending::IpvsOff) => "turned its support for IPVS off",
    };
    let seconds = patience.as_secs();
    Ok(Some(format!(
        "Calico's Felix has not {undone} after {seconds} s; see its log"
    )))
}

/// A table that does not fit may be a leftover on a backend that Felix no longer uses.
fn pending(found: &[Rules], wanted: Wanted) -> Option<Pending> {
    let is_in_use = |rules: &&Rules| {
        wanted
            .is_native
            .is_none_or(|native| rules.is_native == native)
    };
    let mut in_use = found.iter().filter(is_in_use).peekable();
    if found.is_empty() {
        None
    } else if in_use.peek().is_none() {
        Some(Pending::Backend)
    } else if in_use.any(|it| it.supports_ipvs == wanted.supports_ipvs) {
        None
    } else if wanted.supports_ipvs {
        Some(Pending::IpvsOn)
    } else {
        Some(Pending::IpvsOff)
    }
}

/// It goes by kube-proxy's device.
pub fn sees_ipvs() -> Result<bool> {
    Ok(Links::open()?.find(catalog::IPVS_LINK)?.is_some())
}

pub fn has_rules() -> Result<bool> {
    Ok(!while_busy(PATIENCE, rules)?.is_empty())
}

fn is_running() -> Result<bool> {
    Ok(!process::find(|name| PROGRAMS.contains(&name))?.is_empty())
}

fn rules() -> Result<Vec<Rules>> {
    let mut tables = Vec::new();
    if let Some(mut ruleset) = Ruleset::open()? {
        for it in ruleset.tables()? {
            let is_wanted = [NATIVE_TABLE, "filter"].contains(&it.name.as_str());
            if is_wanted && it.family == Family::Ip && !it.is_inet {
                tables.push(Table::new(Backend::Nft, it.family, &it.name));
            }
        }
        nft_chains::find(&mut ruleset, &mut tables, nft_chains::Wanted::All)?;
        ruleset.ensure_unchanged()?;
    }
    let legacy = (Family::Ip, "filter".to_owned());
    if xtables::table_names()?.contains(&legacy) {
        let mut table = Table::new(Backend::Legacy, legacy.0, &legacy.1);
        table.chains = LegacyTable::read(legacy.0, legacy.1)?.blob.chains();
        tables.push(table);
    }
    let has = |chains: &[Chain], name| chains.iter().any(|it| it.name.ends_with(name));
    let calicos = tables.iter().filter(|it| has(&it.chains, FORWARD_CHAIN));
    let rules = calicos.map(|table| Rules {
        is_native: table.name == NATIVE_TABLE,
        supports_ipvs: has(&table.chains, IPVS_CHAIN),
    });
    Ok(rules.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn felix_is_ready_when_the_table_that_it_should_use_fits_the_device() {
        let old = Rules {
            is_native: false,
            supports_ipvs: true,
        };
        let native = Rules {
            is_native: true,
            supports_ipvs: false,
        };
        for (found, is_native, supports_ipvs, awaited) in [
            (&[][..], Some(true), true, None),
            (&[old], None, true, None),
            (&[old], None, false, Some(Pending::IpvsOff)),
            (&[native], None, true, Some(Pending::IpvsOn)),
            (&[old], Some(true), true, Some(Pending::Backend)),
            (&[old, native], Some(true), true, Some(Pending::IpvsOn)),
            (&[old, native], Some(true), false, None),
            (&[old, native], None, false, None),
        ] {
            let wanted = Wanted {
                is_native,
                supports_ipvs,
            };
            assert_eq!(pending(found, wanted), awaited, "{found:?}");
        }
    }
}
