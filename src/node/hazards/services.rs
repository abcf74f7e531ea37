//! The Services that kube-proxy serves on this node, as its state shows them.

use std::collections::BTreeSet;

use crate::model::{Family, Frontend, Node, Portal};
use crate::ownership::{catalog, frontends, sets};

#[derive(Default)]
pub struct Services {
    pub cluster_ips: BTreeSet<Portal>,
    /// External and load-balancer addresses.
    pub external: BTreeSet<Portal>,
    /// By family, protocol and port.
    pub node_ports: BTreeSet<(Family, u8, u16)>,
}

impl Services {
    pub fn of(node: &Node) -> Self {
        let mut services = Self::default();
        // Filter lists only those without endpoints, which nothing answers today either.
        for table in node.tables.iter().filter(|table| table.name == "nat") {
            for (chain, rule, frontend) in frontends::in_table(table) {
                let comment = &table.chains[chain].rules()[rule].comment;
                services.add(frontend, catalog::is_for_external_address(comment));
            }
        }
        for table in &node.native_tables {
            let cluster_ips: BTreeSet<_> = table.cluster_ips.iter().collect();
            for frontend in &table.frontends {
                // The set came with 1.30.
                let is_external = matches!(frontend, Frontend::Portal(it)
                    if !cluster_ips.is_empty() && !cluster_ips.contains(&it.address));
                services.add(*frontend, is_external);
            }
        }
        for is_external in [false, true] {
            let listed = sets::frontends(&node.sets, |set| {
                set.name.ends_with("CLUSTER-IP") != is_external
            });
            listed
                .into_iter()
                .for_each(|it| services.add(it, is_external));
        }
        services
    }

    /// False where there are Services, and all are of the other family.
    pub fn may_use(&self, family: Family) -> bool {
        let mut families = self.cluster_ips.iter().map(|it| Family::of(it.address));
        self.cluster_ips.is_empty() || families.any(|it| it == family)
    }

    fn add(&mut self, frontend: Frontend, is_external: bool) {
        match frontend {
            Frontend::Portal(portal) if is_external => self.external.insert(portal),
            Frontend::Portal(portal) => self.cluster_ips.insert(portal),
            Frontend::NodePort {
                family,
                protocol,
                port,
            } => self.node_ports.insert((family, protocol, port)),
        };
    }
}
