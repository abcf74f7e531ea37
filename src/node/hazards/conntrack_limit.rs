//! kube-proxy sizes the conntrack table at each start. Without it, a node has the kernel's own limit
//! after the next boot, and drops new connections once the table is full.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::available_parallelism;

use anyhow::Result;

use crate::kernel::sysctl;
use crate::node::files;
use crate::node::proxy::Settings;
use crate::proxy_config::conntrack_limit::{DEFAULT_MIN, REMEDY, SYSCTL};
use crate::rollout::check::{Check, Findings};

/// Of two files with one name, only the one in the later folder is read.
const FOLDERS: [&str; 4] = ["/lib", "/usr/lib", "/usr/local/lib", "/etc"];

pub fn judge(settings: &Settings) -> Result<Findings> {
    let number = |name| Ok::<_, anyhow::Error>(sysctl::read(name)?.and_then(|it| it.parse().ok()));
    let in_use: u64 = number("net.netfilter.nf_conntrack_count")?.unwrap_or_default();
    let limit = settings.conntrack_limit;
    let needed = match limit.is_raised() {
        true => Some(limit.on(available_parallelism()?.get() as u64)),
        // The default grows with the cores, and a busy node may have come to need that.
        false => number(SYSCTL)?.filter(|_| limit.is_set() && in_use > DEFAULT_MIN),
    };
    let mut findings = Findings::default();
    if let Some(needed) = needed
        && set_at_boot() < Some(needed)
    {
        let problem = format!(
            "only kube-proxy raises {SYSCTL} to {needed}, so the conntrack table can be smaller \
             after the next boot, and drop connections"
        );
        findings.refuse(
            Check::ConntrackLimit,
            problem,
            format!("Set it at boot: {REMEDY}"),
        );
    }
    Ok(findings)
}

/// A file that cannot be read sets nothing.
fn set_at_boot() -> Option<u64> {
    let found = FOLDERS.map(|it| files::matching(&Path::new(it).join("sysctl.d/*.conf")));
    let found = found.into_iter().flatten().flatten();
    let by_name = BTreeMap::from_iter(found.map(|it| (it.file_name().map(ToOwned::to_owned), it)));
    let in_order = by_name.into_values().chain(["/etc/sysctl.conf".into()]);
    let texts = in_order.filter_map(|it| files::read_text(&it, files::LARGEST_CONFIG).ok()?);
    texts
        .rev()
        .find_map(|it| it.lines().rev().find_map(limit_in))
}

fn limit_in(line: &str) -> Option<u64> {
    let (name, value) = line.split_once('=')?;
    let name = name.trim().trim_start_matches('-').replace('/', ".");
    let is_the_limit = [SYSCTL, "net.nf_conntrack_max"].contains(&name.as_str());
    value.trim().parse().ok().filter(|_| is_the_limit)
}
