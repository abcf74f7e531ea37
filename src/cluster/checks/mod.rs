//! The checks that come before any change. Each is a pure function of the snapshot.

pub mod dependents;
pub mod hazards;
pub mod owner;
pub mod replacement;
pub mod version;

pub use crate::rollout::check::{Check, Findings};
pub use crate::rollout::some_of;
