//! node-local-dns, where it answers on a Service's address in kube-proxy's place.

use std::net::IpAddr;

use serde_json::Value;

use super::program::Program;
use super::service;
use crate::cluster::objects::DAEMON_SET;
use crate::cluster::snapshot::Snapshot;

pub struct DnsCache<'a> {
    pub daemon_set: &'a Value,
    pub service: &'a Value,
    pub address: IpAddr,
}

/// One that listens only on its link-local address, or sets up no interface, is not among them.
pub fn find(cluster: &Snapshot) -> Vec<DnsCache<'_>> {
    let programs = cluster.all(DAEMON_SET);
    let programs = programs.flat_map(|it| Program::all_of(cluster, it));
    let mut found = Vec::new();
    for program in programs.filter(|it| it.switch("setupinterface") != Some(false)) {
        let listed = program.list("localip");
        for address in listed.iter().filter_map(|it| it.parse().ok()) {
            let mut services = service::proxied(cluster);
            let taken = services.find(|it| service::cluster_addresses(it).any(|it| it == address));
            found.extend(taken.map(|service| DnsCache {
                daemon_set: program.workload,
                service,
                address,
            }));
        }
    }
    found
}
