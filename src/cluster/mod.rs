//! The API side: look at the cluster, plan and check with pure functions, then apply the plan.

mod api;
mod apply;
mod checks;
mod conduct;
mod fetch;
mod modules;
mod objects;
mod plans;
mod services;
mod snapshot;

pub use conduct::module::{ROLLOUT, rollout};
pub use modules::{REMOVE, SWITCH, remove, switch};
