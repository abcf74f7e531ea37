//! The modules of the `unproxy.kube` Ansible collection. See `docs/development/architecture.md`.

pub mod ansible;
#[cfg(feature = "cluster")]
pub mod cluster;
pub mod kernel;
pub mod model;
pub mod network_plugins;
pub mod node;
pub mod ownership;
pub mod proxy_config;
pub mod rollout;
pub mod yaml;
