//! What else a change would break.
