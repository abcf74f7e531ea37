//! Probes and the rehearsal.
