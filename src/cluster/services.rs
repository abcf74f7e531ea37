//! The Services to probe, read from the API.
