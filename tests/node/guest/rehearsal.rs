//! The rehearsal on stock kernels, and in IPVS mode.
