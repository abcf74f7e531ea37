//! Probes and the rehearsal, on a node that is cabled to a pod and to a server.
//!
//! kube-proxy's rules are written here by hand, in its shapes; `tests/cluster` has the real one.

pub mod network;
pub mod rehearsal;
mod trying;
