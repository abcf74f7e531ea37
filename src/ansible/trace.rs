//! What `-vvv` shows: each step, its time, and each change of state. The lines are for bug
//! reports, so they hold names and counts, and never an object's content or a credential.

use std::fmt::Display;
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

static START: OnceLock<Instant> = OnceLock::new();
static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(super) fn start() {
    START.get_or_init(Instant::now);
}

/// `None` unless it was started.
pub(super) fn take() -> Option<Vec<String>> {
    START
        .get()
        .and(LINES.lock().ok().as_deref_mut().map(std::mem::take))
}

pub fn note(line: impl Display) {
    if let (Some(start), Ok(mut lines)) = (START.get(), LINES.lock()) {
        lines.push(format!("{:7.3} s {line}", start.elapsed().as_secs_f32()));
    }
}

pub fn timed<T, E>(step: impl Display, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let (start, outcome) = (Instant::now(), work());
    let ending = if outcome.is_ok() {
        "took"
    } else {
        "failed after"
    };
    note(format_args!(
        "{step}: {ending} {:.3} s",
        start.elapsed().as_secs_f32()
    ));
    outcome
}
