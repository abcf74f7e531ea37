//! node-local-dns, where it answers on a Service's address in kube-proxy's place.

use std::net::IpAddr;

use super::program::Program;
use crate::cluster::objects::{DAEMON_SET, PodSpec, Service};
use crate::cluster::snapshot::Snapshot;

pub struct DnsCache<'a> {
    pub pod: PodSpec<'a>,
    pub service: &'a Service,
    pub address: IpAddr,
}

/// One that listens only on its link-local address, or sets up no interface, is not among them.
pub fn find(cluster: &Snapshot) -> Vec<DnsCache<'_>> {
    let programs = cluster.templates(DAEMON_SET);
    let programs = programs.flat_map(|it| Program::all_of(cluster, it));
    let mut found = Vec::new();
    for program in programs.filter(|it| it.switch("setupinterface") != Some(false)) {
        let listed = program.list("localip");
        for address in listed.iter().filter_map(|it| it.parse().ok()) {
            let has_it = |service: &&Service| service.cluster_addresses().any(|own| own == address);
            let taken = cluster.proxied().find(has_it);
            found.extend(taken.map(|service| DnsCache {
                pod: program.pod,
                service,
                address,
            }));
        }
    }
    found
}
