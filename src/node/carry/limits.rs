//! When connections cannot be carried. The purge and the checks before it ask the same questions.

use anyhow::{Result, ensure};

use crate::kernel::{modules, sysctl};
use crate::model::Portal;

/// The pause and the record grow with their number.
const MOST_CONNECTIONS: usize = 250_000;
/// The first whose tables can go with their process.
const OLDEST_KERNEL: (u32, u32) = (5, 13);
pub const OLD_KERNEL: &str = "that needs Linux 5.13 or later, with nftables";
const EXPIRES_WITH_SERVICE: &str = "net.ipv4.vs.expire_nodest_conn";

/// Why this node can carry none.
pub fn obstacle(deletes_services: bool) -> Result<Option<String>> {
    if !modules::is_at_least(OLDEST_KERNEL) {
        return Ok(Some(OLD_KERNEL.into()));
    }
    let holds_on =
        deletes_services && sysctl::read(EXPIRES_WITH_SERVICE)?.is_none_or(|it| it == "0");
    Ok(holds_on.then(|| format!("{EXPIRES_WITH_SERVICE} is 0")))
}

pub fn check_count(open: usize) -> Result<()> {
    ensure!(
        open <= MOST_CONNECTIONS,
        "{open} connections are open through IPVS, and keep_connections carries at most \
         {MOST_CONNECTIONS}. Run again when there are fewer, or turn it off to cut them"
    );
    Ok(())
}

/// A warning, if the connections that are open now would not outlast these services.
pub fn foresee_loss(services: &[Portal]) -> Result<Option<String>> {
    if services.is_empty() {
        return Ok(None);
    }
    let open = super::active(&services.iter().copied().collect())?;
    Ok(match obstacle(true)? {
        _ if open == 0 => None,
        Some(obstacle) => Some(format!(
            "the connections that are open through IPVS would be cut, and cannot be kept: \
             {obstacle}. Set unproxy_drain if they matter"
        )),
        None => check_count(open).err().map(|it| it.to_string()),
    })
}
