//! A table that goes with the process that made it.
