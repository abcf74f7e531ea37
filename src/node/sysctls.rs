//! kube-proxy sets sysctls from its config when it starts, and one with the old config does not set
//! them back. So a node notes what they were, for as long as its switch can be undone.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::records;
use crate::ansible::Report;
use crate::kernel::sysctl;
use crate::ownership::catalog::ROUTE_LOCALNET;
use crate::proxy_config::Overrides;

const RECORD: records::Kind = records::Kind {
    name: "sysctls",
    format: 1,
};

const LIMIT: &str = "net.netfilter.nf_conntrack_max";

/// Each setting with a sysctl that follows from it.
const SET_BY: [(&str, &str); 11] = [
    ("conntrack.maxPerCore", LIMIT),
    ("conntrack.min", LIMIT),
    (
        "conntrack.tcpBeLiberal",
        "net.netfilter.nf_conntrack_tcp_be_liberal",
    ),
    (
        "conntrack.tcpCloseWaitTimeout",
        "net.netfilter.nf_conntrack_tcp_timeout_close_wait",
    ),
    (
        "conntrack.tcpEstablishedTimeout",
        "net.netfilter.nf_conntrack_tcp_timeout_established",
    ),
    (
        "conntrack.udpStreamTimeout",
        "net.netfilter.nf_conntrack_udp_timeout_stream",
    ),
    (
        "conntrack.udpTimeout",
        "net.netfilter.nf_conntrack_udp_timeout",
    ),
    ("iptables.localhostNodePorts", ROUTE_LOCALNET),
    ("ipvs.strictARP", "net.ipv4.conf.all.arp_announce"),
    ("ipvs.strictARP", "net.ipv4.conf.all.arp_ignore"),
    ("nodePortAddresses", ROUTE_LOCALNET),
];

#[derive(Default, Serialize, Deserialize)]
struct Record {
    sysctls: BTreeMap<String, String>,
}

/// Ahead of a kube-proxy with these settings. A value that an unfinished run has noted stays.
pub fn note(overrides: &Overrides) -> Result<()> {
    let mut record: Record = RECORD.read()?.unwrap_or_default();
    let known = record.sysctls.len();
    for name in changed_by(overrides) {
        if let Some(value) = sysctl::read(name)? {
            record.sysctls.entry(name.into()).or_insert(value);
        }
    }
    match record.sysctls.len() > known {
        true => RECORD.write(record),
        false => Ok(()),
    }
}

pub fn set_back(report: &mut Report) -> Result<()> {
    let record: Record = RECORD.read()?.unwrap_or_default();
    for (name, value) in &record.sysctls {
        let is_ours = SET_BY.iter().any(|it| it.1 == name);
        let differs = is_ours && sysctl::read(name)?.is_some_and(|now| now != *value);
        if differs && !would_drop_packets(name, value)? {
            sysctl::write(name, value)?;
            report.changed = true;
            report.diff.push(format!("+ sysctl {name}={value}"));
        }
    }
    forget()
}

pub fn forget() -> Result<()> {
    RECORD.remove()
}

fn changed_by(overrides: &Overrides) -> impl Iterator<Item = &'static str> {
    let settings = overrides.settings().into_iter();
    let names = Vec::from_iter(settings.map(|(path, _)| path.join(".")));
    let rows = SET_BY.iter();
    rows.filter_map(move |(setting, sysctl)| {
        names.iter().any(|name| name == setting).then_some(*sysctl)
    })
}

/// A table that has outgrown its old limit would take no new connection.
fn would_drop_packets(name: &str, value: &str) -> Result<bool> {
    if name != LIMIT {
        return Ok(false);
    }
    let count = sysctl::read("net.netfilter.nf_conntrack_count")?;
    let count = count.and_then(|it| it.parse::<u64>().ok());
    Ok(count
        .zip(value.parse().ok())
        .is_some_and(|(count, limit)| count >= limit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sysctls_of_the_given_settings_are_noted() {
        let text = "{ipvs: {strictARP: true, scheduler: lc}, conntrack: {min: 1}}";
        let names = Vec::from_iter(changed_by(&Overrides::new(text.into()).unwrap()));
        let arp = [
            "net.ipv4.conf.all.arp_announce",
            "net.ipv4.conf.all.arp_ignore",
        ];
        assert_eq!(names, [LIMIT, arp[0], arp[1]]);
    }

    #[test]
    fn a_record_of_format_1_opens() {
        let record: Record =
            serde_json::from_str(include_str!("../../tests/fixtures/sysctls-1.json")).unwrap();
        assert_eq!(
            record.sysctls["net.netfilter.nf_conntrack_udp_timeout"],
            "30"
        );
    }
}
