//! The API side: look at the cluster, plan and check with pure functions, then apply the plan.

mod api;
mod apply;
mod checks;
mod fetch;
mod locking;
mod modules;
mod objects;
mod owners;
mod plans;
mod preflight;
mod reconcile;
mod server;
mod services;
mod snapshot;

pub use modules::{REMOVE, SWITCH, remove, switch};
pub use reconcile::module::{ROLLOUT, rollout};
