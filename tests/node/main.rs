//! The node modules' real binaries on a real kernel, with the stock programs as the judge.
//!
//! Every test needs root, and makes its own network and mount namespace. Those marked `ignore`
//! need Debian's kernel: `make test-all` runs them in QEMU guests.

mod args;
mod bare_kernel;
mod chains;
mod config;
mod connections;
mod detach;
mod faults;
mod flows;
mod guest;
mod hazards;
mod info;
mod kills;
mod many_chains;
mod modes;
mod probes;
mod random;
mod removal;
mod running;
mod saved;
mod sets;
mod support;
mod traffic;
