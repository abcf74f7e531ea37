//! Proving that a Service answers, with nothing but a TCP connection.

use std::net::{SocketAddr, TcpStream};
use std::thread::{scope, sleep};
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(500);
const MOST_AT_ONCE: usize = 32;

/// Only numbers: a name could resolve through the very Service that is in doubt.
pub fn parse_target(text: &str) -> Result<SocketAddr, String> {
    let target = text
        .parse()
        .ok()
        .filter(|target: &SocketAddr| target.port() != 0);
    target
        .ok_or_else(|| "is not an address and port, such as 10.96.0.1:443 or [fd00::1]:443".into())
}

/// For each target, why its last attempt failed, or nothing if one succeeded.
pub fn failures(targets: &[SocketAddr], attempts: u64, timeout: Duration) -> Vec<Option<String>> {
    let probe = |target: &SocketAddr| {
        let mut failure = TcpStream::connect_timeout(target, timeout).err()?;
        for _ in 1..attempts {
            sleep(PAUSE);
            failure = TcpStream::connect_timeout(target, timeout).err()?;
        }
        Some(failure.to_string())
    };
    let probe_together = |group: &[SocketAddr]| {
        scope(|threads| {
            let running: Vec<_> = group
                .iter()
                .map(|target| threads.spawn(move || probe(target)))
                .collect();
            running
                .into_iter()
                .map(|it| it.join().expect("a panic ends the process"))
                .collect::<Vec<_>>()
        })
    };
    targets
        .chunks(MOST_AT_ONCE)
        .flat_map(probe_together)
        .collect()
}
