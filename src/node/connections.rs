//! What would become of a node's open connections, found by the code that the purges use.

use anyhow::Result;

use super::carry::{Carry, TooMany, not_kept};
use super::observe::look_at_entrances;
use super::purge::Options;
use super::retry::while_busy;
use crate::ansible::Report;
use crate::ownership::summary::Connections;
use crate::rollout::check::{Check, Findings};

#[derive(Debug)]
pub struct Forecast {
    pub counts: Connections,
    /// A refusal for each loss that the options do not ask for.
    pub findings: Findings,
}

/// Changes nothing, and needs no kube-proxy to end or to start first.
pub fn forecast(options: &Options) -> Result<Forecast> {
    const REMEDY: &str = "Drain each batch with unproxy_drain, or skip this check";
    let options = &options.preview();
    let (mut carry, mut notes, plan) = while_busy(options.patience, || {
        let mut carry = Carry::new(options);
        let mut notes = Report::default();
        let (mut seen, plan) = look_at_entrances(&options.policy)?;
        carry.keep_translated(&mut seen, &plan, &mut notes)?;
        Ok((carry, notes, plan))
    })?;
    let mut findings = Findings::default();
    if let Err(error) = carry.hand_over(&plan, &mut notes) {
        let too_many: TooMany = error.downcast()?;
        carry.counts.lost += too_many.0;
        findings.refuse(
            Check::Connections,
            too_many.to_string(),
            "The option is unproxy_keep_connections",
        );
    }
    // Those that an earlier switch carried.
    let mut earlier = Carry::new(options);
    earlier.tidy(&mut notes)?;
    carry.counts.lost += earlier.losses.iter().map(|(count, _)| count).sum::<usize>();
    for (count, reason) in carry.losses.iter().chain(&earlier.losses) {
        findings.refuse(Check::Connections, not_kept(*count, reason), REMEDY);
    }
    notes.warnings.iter().for_each(|it| findings.warn(it));
    if let Some(programs) = carry.programs_with_kept_sockets()? {
        findings.warn(format!(
            "these programs' UDP sockets will stay with one endpoint until they connect anew: {programs}"
        ));
    }
    Ok(Forecast {
        counts: carry.counts,
        findings,
    })
}
