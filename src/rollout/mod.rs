//! The decisions of a rollout, as pure functions. `docs/architecture.md` shows who makes which.

pub mod check;
pub mod probe;

/// Names for a message, which stays short on a large cluster.
pub fn some_of(names: impl IntoIterator<Item: std::fmt::Display>) -> String {
    crate::ansible::sample(names, 10, ", ")
}
