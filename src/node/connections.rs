//! What would become of a node's open connections, found by the code that the purges use.

use anyhow::Result;

use super::carry::{Carry, TooMany};
use super::observe::look;
use super::purge::Options;
use super::retry::while_busy;
use crate::ansible::Report;
use crate::ownership::plan::Scope;
use crate::ownership::summary::Connections;
use crate::rollout::check::{Check, Findings};

#[derive(Debug)]
pub struct Forecast {
    pub counts: Connections,
    /// A refusal where the node can keep none of IPVS's, and a warning for each other loss.
    pub findings: Findings,
}

/// Changes nothing, and needs no kube-proxy to end or to start first.
pub fn forecast(options: &Options) -> Result<Forecast> {
    const REMEDY: &str = "Drain each batch with unproxy_drain, or skip this check";
    let options = &options.preview();
    let (mut carry, notes, plan) = while_busy(options.patience, || {
        let mut carry = Carry::new(options);
        let mut notes = Report::default();
        let (mut seen, plan) = look(&options.policy, Scope::Both)?;
        carry.keep_translated(&mut seen, &plan, &mut notes)?;
        Ok((carry, notes, plan))
    })?;
    let mut findings = Findings::default();
    notes.warnings.iter().for_each(|it| findings.warn(it));
    let mut losses = Report::default();
    if let Err(error) = carry.hand_over(&plan, &mut losses) {
        let too_many: TooMany = error.downcast()?;
        carry.counts.lost += too_many.0;
        findings.refuse(
            Check::Connections,
            too_many.to_string(),
            "The option is unproxy_keep_connections",
        );
    }
    if let Some(obstacle) = &carry.obstacle {
        let problem = format!(
            "leaving IPVS mode would cut {} open connections, since {obstacle}",
            carry.counts.lost
        );
        findings.refuse(Check::Connections, problem, REMEDY);
    } else {
        losses.warnings.iter().for_each(|it| findings.warn(it));
    }
    Ok(Forecast {
        counts: carry.counts,
        findings,
    })
}
