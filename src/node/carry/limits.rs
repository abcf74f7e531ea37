//! When connections cannot be carried. The purge and the checks before it ask the same questions.

use std::fmt;

use anyhow::{Result, ensure};

use super::{entries, tables};
use crate::kernel::own_table::Temporary;
use crate::model::Portal;

/// The pause and the record grow with their number.
const MOST_CONNECTIONS: usize = 250_000;

/// Why this node can carry none. Distributions backport features and faults, so each is tried.
pub fn obstacle() -> Option<String> {
    if let Err(error) = try_a_table() {
        return Some(format!(
            "this kernel refuses the nftables table that pauses them ({error})"
        ));
    }
    let error = entries::try_out(entries::for_trial()).err()?;
    Some(format!(
        "this kernel refuses a new conntrack entry ({error})"
    ))
}

pub fn try_a_table() -> Result<()> {
    Temporary::try_out(&tables::trial(entries::for_trial()))
}

#[derive(Debug)]
pub struct TooMany(pub usize);

impl fmt::Display for TooMany {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{} connections are open through IPVS, and keep_connections carries at most \
             {MOST_CONNECTIONS}. Run again when there are fewer, or turn it off to cut them",
            self.0
        )
    }
}

pub fn check_count(open: usize) -> Result<()> {
    ensure!(open <= MOST_CONNECTIONS, TooMany(open));
    Ok(())
}

/// A warning, if the connections that are open now would not outlast these services.
pub fn foresee_loss(services: &[Portal]) -> Result<Option<String>> {
    let open: usize = super::active(services.iter().copied())?.values().sum();
    if open == 0 {
        return Ok(None);
    }
    Ok(match obstacle() {
        Some(obstacle) => Some(format!(
            "the connections that are open through IPVS would be cut, and cannot be kept: \
             {obstacle}. Set unproxy_drain if they matter"
        )),
        None => check_count(open).err().map(|it| it.to_string()),
    })
}
