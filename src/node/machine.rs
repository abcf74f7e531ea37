//! What this host is, read as kubelet reads it.

use std::fs;
use std::net::IpAddr;

use anyhow::Result;

use crate::kernel::address;
use crate::kernel::link::Links;
use crate::ownership::catalog::{IPVS_LINK, ROUTER_LINK};
use crate::rollout::machine::{self, Machine};

pub fn read() -> Result<Machine> {
    let id = |paths: &[&str]| {
        let first = paths.iter().find_map(|it| fs::read_to_string(it).ok());
        machine::id(&first?)
    };
    // These hold the Services' addresses, which may be those of other nodes.
    let (links, mut shared) = (Links::open()?, Vec::new());
    for name in [IPVS_LINK, ROUTER_LINK] {
        shared.extend(links.find(name)?.map(|it| it.index));
    }
    let own = address::list()?.into_iter();
    let own = own.filter(|it| !shared.contains(&it.link));
    let is_link_local = |it: &IpAddr| matches!(it, IpAddr::V6(it) if it.is_unicast_link_local());
    Ok(Machine {
        boot_id: id(&["/proc/sys/kernel/random/boot_id"]),
        system_uuid: id(&["/sys/class/dmi/id/product_uuid"]),
        machine_id: id(&["/etc/machine-id", "/var/lib/dbus/machine-id"]),
        addresses: (own.map(|it| it.net.addr()))
            .filter(|it| !is_link_local(it))
            .collect(),
    })
}
