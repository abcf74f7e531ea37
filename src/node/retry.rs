//! Waiting out other programs, within a bound.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::kernel::Busy;

/// Where no option says how long to wait.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// Even without any patience, one lost race is no failure.
const FEWEST_TRIES: u32 = 3;

/// Repeats `attempt`, ever more slowly, until its result `is_final` or the patience is at its end.
/// Returns the last result.
pub fn poll<T>(
    patience: Duration,
    longest_pause: Duration,
    mut attempt: impl FnMut() -> T,
    is_final: impl Fn(&T) -> bool,
) -> T {
    let (start, mut tries, mut pause) = (Instant::now(), 0, longest_pause / 16);
    loop {
        let result = attempt();
        tries += 1;
        if is_final(&result) || tries >= FEWEST_TRIES && start.elapsed() >= patience {
            return result;
        }
        drop(result);
        // The clock's low digits keep two programs from falling into step.
        sleep(pause.mul_f64(f64::from(start.elapsed().subsec_nanos() % 997) / 997.0));
        pause = longest_pause.min(pause * 2);
    }
}

/// Repeats `attempt` while it is `Busy`.
pub fn while_busy<T>(patience: Duration, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let is_final = |it: &Result<T>| !matches!(it, Err(error) if error.is::<Busy>());
    match poll(patience, Duration::from_millis(50), attempt, is_final) {
        Err(error) if error.is::<Busy>() => bail!(
            "{error:#} (gave up after wait_timeout, {} s)",
            patience.as_secs()
        ),
        done => done,
    }
}
