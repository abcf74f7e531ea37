//! Whether a host is the machine of a Node.
//!
//! No one fact tells. Cloned machines share a machine id and perhaps a system UUID, nodes on one
//! kernel share a boot id, and clusters in separate networks share addresses.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::some_of;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Machine {
    pub boot_id: Option<String>,
    pub system_uuid: Option<String>,
    pub machine_id: Option<String>,
    pub addresses: BTreeSet<IpAddr>,
}

impl Machine {
    /// For a Node's machine: the first of the ids that outlast a reboot which `host` has otherwise.
    fn other_lasting_id(&self, host: &Self) -> Option<&'static str> {
        let ids = [
            ("machine id", &self.machine_id, &host.machine_id),
            ("system UUID", &self.system_uuid, &host.system_uuid),
        ];
        ids.iter().find(|it| differ(it.1, it.2)).map(|it| it.0)
    }

    /// The same with the boot id, which counts only where both were read at about the same time.
    fn other_id(&self, host: &Self) -> Option<&'static str> {
        let boot_id = differ(&self.boot_id, &host.boot_id).then_some("boot id");
        self.other_lasting_id(host).or(boot_id)
    }

    /// For a Node's machine. This alone proves a match, whatever the other Nodes report.
    pub fn is(&self, host: &Self) -> bool {
        self.other_id(host).is_none() && !self.addresses.is_disjoint(&host.addresses)
    }

    /// For a Node's machine that `host` was proved to be, perhaps before a reboot.
    pub fn is_still(&self, host: &Self) -> bool {
        let is_same_boot = host.boot_id.is_some() && self.boot_id == host.boot_id;
        self.other_lasting_id(host).is_none()
            && (is_same_boot || !self.addresses.is_disjoint(&host.addresses))
    }

    /// For a Node's machine that is not `host`, in words.
    pub fn difference(&self, host: &Self) -> String {
        match self.other_id(host) {
            Some(id) => format!("kubelet reports another {id}"),
            None if self.addresses.is_empty() => "kubelet reports no address".into(),
            None => format!("it has none of {}", some_of(&self.addresses)),
        }
    }
}

/// kubelet reports an id that it cannot read as empty text.
pub fn id(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|it| !it.is_empty())
}

fn differ(own: &Option<String>, other: &Option<String>) -> bool {
    matches!((own, other), (Some(own), Some(other)) if !own.eq_ignore_ascii_case(other))
}

/// The Nodes that are proved to be `host`. There is one, unless kubelet ran there under several names.
pub fn nodes_of<'a>(host: &Machine, nodes: &[(&'a str, Machine)]) -> Vec<&'a str> {
    let proved = nodes.iter().filter(|it| it.1.is(host));
    let proved: Vec<_> = proved.map(|it| it.0).collect();
    // Behind NAT a Node's address is not on its host. Then it must have its kernel to itself.
    let is_booted = |it: &&(_, Machine)| host.boot_id.is_some() && it.1.boot_id == host.boot_id;
    match Vec::from_iter(nodes.iter().filter(is_booted)).as_slice() {
        [(name, node)]
            if proved.is_empty()
                && node.machine_id.is_some()
                && node.machine_id == host.machine_id
                && node.other_id(host).is_none() =>
        {
            vec![name]
        }
        _ => proved,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Boot id, system UUID, machine id and the last number of an address. A dash is unknown.
    fn machine(text: &str) -> Machine {
        let words: Vec<_> = text.split(' ').map(|it| it.replace('-', "")).collect();
        Machine {
            boot_id: id(&words[0]),
            system_uuid: id(&words[1]),
            machine_id: id(&words[2]),
            addresses: format!("10.0.0.{}", words[3]).parse().into_iter().collect(),
        }
    }

    #[test]
    fn no_single_fact_proves_a_match() {
        for (case, host, nodes, wanted) in [
            ("plain", "b u m 1", ["b U m 1", "c v n 2"], "first"),
            ("clones", "c u m 2", ["b u m 1", "c u m 2"], "second"),
            ("a clone elsewhere", "x u m 1", ["b u m 1", "c u m 2"], ""),
            ("one kernel", "b u m 2", ["b u m 1", "b u m 2"], "second"),
            ("no node on it", "b u m 3", ["b u m 1", "b u m 2"], ""),
            ("its other cluster", "b u x 1", ["b u m 1", "b u n 2"], ""),
            ("the same range", "x y z 1", ["b u m 1", "c v n 2"], ""),
            ("behind NAT", "b u m 9", ["b u m 1", "c u m 2"], "first"),
            ("no DMI", "b - m 1", ["b m m 1", "c n n 2"], "first"),
            ("nothing known", "b u m 1", ["- - - -", "- - - 2"], ""),
            ("renamed", "b u m 1", ["b u m 1", "b u m 1"], "first second"),
        ] {
            let nodes = [("first", machine(nodes[0])), ("second", machine(nodes[1]))];
            assert_eq!(nodes_of(&machine(host), &nodes).join(" "), wanted, "{case}");
        }
    }

    #[test]
    fn a_reboot_makes_no_other_machine() {
        let node = machine("b u m 1");
        assert!(node.is_still(&machine("c u m 1")));
        assert!(!node.is_still(&machine("c u m 2")));
        assert!(!node.is_still(&machine("b u n 1")));
    }
}
