//! Once kube-proxy is back, it alone decides where a UDP socket sends. The rule that a removal left
//! would come before IPVS, and before the refusal of a Service that has no endpoint.

use anyhow::Result;

use super::remains::Remains;
use super::{Carry, udp};
use crate::ansible::Report;
use crate::node::proxy;
use crate::node::purge::Options;
use crate::node::retry::while_busy;

/// Deletes those rules if a kube-proxy has synced here. In check mode it only names them.
pub fn yield_sockets(options: &Options, report: &mut Report) -> Result<()> {
    let held = while_busy(options.patience, Remains::find)?.sockets;
    if held.is_empty() {
        return Ok(());
    }
    let mut options = Options {
        keeps_connections: true,
        ..options.clone()
    };
    let running: Result<Vec<_>> = proxy::running()?.iter().map(|it| it.status()).collect();
    options.policy.keep = running?
        .iter()
        .filter(|it| it.synced)
        .find_map(|it| it.mode);
    match options.policy.keep {
        None => {}
        Some(mode) if options.check_mode => {
            let open = udp::still_open(&held)?.into_iter().map(|it| it.ends);
            for program in udp::by_program(open)? {
                report.warn(format!(
                    "kube-proxy is back, but a removal's rule still decides for the UDP sockets of \
                     {program}. Any rollout deletes it, as does netfilter_purge with `keep_mode: {mode}`"
                ));
            }
        }
        Some(_) => {
            Carry::new(&options).tidy(&mut Report::default())?;
            report.changed = true;
        }
    }
    Ok(())
}
