//! The ownership rules on the captured nodes of `tests/fixtures/nodes`, with no kernel and no root.
//! `tests/node` shows that a kernel carries out the same plans.

mod capture;
mod chains;
mod ipvs;
mod saved;
