//! The decisions of a rollout, as pure functions. `docs/development/architecture.md` shows who makes which.

pub mod batches;
pub mod check;
pub mod closing;
pub mod comparison;
pub mod first_sync;
pub mod gapless;
pub mod hold;
pub mod kubespray;
pub mod lifecycle;
pub mod machine;
pub mod messages;
pub mod node_checks;
pub mod node_proxy;
pub mod operation;
pub mod plugin;
pub mod probe;
pub mod progress;
pub mod protocol;
pub mod run;
pub mod service_range;
pub mod settings;
pub mod traffic;
pub mod verdict;

/// Names for a message, which stays short on a large cluster.
pub fn some_of(names: impl IntoIterator<Item: std::fmt::Display>) -> String {
    crate::ansible::sample(names, 10, ", ")
}

/// The same, where there may be none.
pub fn listed(names: impl IntoIterator<Item: std::fmt::Display>) -> Option<String> {
    let mut names = names.into_iter().peekable();
    names.peek().is_some().then(|| some_of(names))
}
