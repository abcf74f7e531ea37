//! The node modules: observe, plan, apply, and observe again.

mod api_route;
mod apply;
pub mod carry;
mod cni;
pub mod connections;
mod describe;
pub mod detach;
mod empty_mode;
mod endpoints;
mod felix;
mod files;
pub mod flows;
mod guard;
mod hazards;
pub mod hold;
pub mod info;
mod machine;
mod nft_chains;
mod observe;
mod options;
mod other_nat;
mod own_proxy;
pub mod probe;
mod proxy;
pub mod purge;
mod records;
mod retry;
mod saved;
mod sysctls;
mod systemd;
pub mod task;
pub mod traffic;
mod unit;
pub mod way_to_the_api;

use nix::libc;

use crate::ansible::Report;
use crate::kernel::error_code;
use crate::ownership::Notes;

/// Adds the remedy to a failure that a lack of privileges caused.
fn explain_privileges(error: anyhow::Error) -> anyhow::Error {
    match error_code(&error) {
        Some(libc::EPERM | libc::EACCES) => anyhow::anyhow!(
            "{error:#}. This module needs root with CAP_NET_ADMIN: use `become: true` (-b)"
        ),
        _ => error,
    }
}

fn add_notes(report: &mut Report, notes: &Notes) {
    for (object, reason) in &notes.kept {
        report.keep(object, reason);
    }
    notes.warnings.iter().for_each(|it| report.warn(it));
}
