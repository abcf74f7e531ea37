//! Leading the probes' connections past kube-proxy, and no others.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};

use super::ipvs;
use crate::kernel::own_table::{
    Action, Chain, Field, Hook, Key, Packet, Set, Table, Temporary, Test,
};
use crate::model::Family;
use crate::node::other_nat::AHEAD_OF_KUBE_PROXY;
use crate::node::probe::connection::{self, Connection};
use crate::node::probe::pods::LivePod;
use crate::node::probe::rounds::{self, Errors};
use crate::rollout::probe::{Origin, Probe};

/// Ahead of conntrack, and of the raw table.
const BEFORE_TRACKING: i32 = -301;
/// A probe's conntrack entry outlives it. In the default zone, it would leave untranslated the next
/// ordinary connection that has the same source port. Network plugins use 0 to 255 and 64000 up.
const ZONES: std::ops::Range<u32> = 30_000..60_000;

/// Where an origin's packets enter, and the sets of its tracked and untracked connections.
struct Entrance(Hook, [Set; 2]);

const FIELDS: &[Field] = &[
    Field::SourceAddress,
    Field::DestinationAddress,
    Field::Protocol,
    Field::SourcePort,
    Field::DestinationPort,
];

/// A port that the probe holds is enough to tell the host's own connections apart.
const HOST: Entrance = Entrance(
    Hook::Output,
    sets(["host", "host-untracked"], FIELDS.split_at(1).1),
);
const POD: Entrance = Entrance(Hook::Prerouting, sets(["pod", "pod-untracked"], FIELDS));

const fn sets(names: [&'static str; 2], fields: &'static [Field]) -> [Set; 2] {
    [
        Set {
            name: names[0],
            fields,
        },
        Set {
            name: names[1],
            fields,
        },
    ]
}

pub struct Bypass {
    tables: Temporary,
    in_ipvs: ipvs::Services,
}

impl Bypass {
    /// Between attempts no connection takes it.
    pub fn set_up(probes: &[Probe]) -> Result<Self> {
        let family = |probe: &Probe| Family::of(probe.target.address.ip());
        let families: BTreeSet<_> = probes.iter().map(family).collect();
        let tables = Temporary::write(families.into_iter().map(table).collect())
            .context("this kernel lacks nftables' nat or conntrack zones")?
            .context("it needs Linux 5.13 or later, with nftables")?;
        Ok(Self {
            tables,
            in_ipvs: ipvs::Services::find()?,
        })
    }

    pub fn attempt(
        &mut self,
        probes: &[&Probe],
        pod: Option<&LivePod>,
        untracked: bool,
        timeout: Duration,
    ) -> Result<Errors> {
        let connections = rounds::open(probes, pod)?;
        let (mut from_host, mut from_pod) = (Vec::new(), Vec::new());
        for (probe, connection) in probes.iter().zip(&connections) {
            match (connection.packet(), pod) {
                (Some(packet), Some(pod)) if probe.origin == Origin::Pod => {
                    from_pod.extend(from_each_address(packet, pod));
                }
                (packet, _) => from_host.extend(packet),
            }
        }
        let hidden = [(HOST, from_host), (POD, from_pod)].map(|(Entrance(_, sets), packets)| {
            let set = sets[usize::from(untracked)];
            (
                set,
                Vec::from_iter(packets.iter().map(|it| Key::of_packet(it, set))),
            )
        });
        let mut change = |how: fn(&mut Temporary, Set, &[Key]) -> Result<()>| {
            let mut each = hidden.iter();
            each.try_for_each(|(set, keys)| how(&mut self.tables, *set, keys))
        };

        // The ports are ours from before they are hidden until after.
        change(Temporary::insert).context("cannot hide the probes from kube-proxy")?;
        let mut errors = connection::try_all(&connections, timeout)?;
        let taken = self.in_ipvs.taken(probes, &connections)?;
        connections.iter().for_each(Connection::abort);
        change(Temporary::remove).context("cannot end the rehearsal's attempt")?;

        for position in taken {
            errors[position] = Some("only kube-proxy's IPVS service took it".into());
        }
        Ok(errors)
    }
}

/// The kernel chooses among them only when it connects.
fn from_each_address(packet: Packet, pod: &LivePod) -> impl Iterator<Item = Packet> {
    let addresses = pod.identity.addresses.iter().collect::<BTreeSet<_>>();
    let of_family = addresses
        .into_iter()
        .filter(move |it| it.is_ipv4() == packet.source.is_ipv4());
    of_family.map(move |address| Packet {
        source: SocketAddr::new(*address, packet.source.port()),
        ..packet
    })
}

fn table(family: Family) -> Table {
    let pid = std::process::id();
    let zone = (ZONES.start + pid % (ZONES.end - ZONES.start)) as u16;
    let chains = |Entrance(hook, [tracked, untracked])| {
        [
            (BEFORE_TRACKING, tracked, Action::Zone(zone)),
            (AHEAD_OF_KUBE_PROXY, tracked, Action::KeepDestination),
            (BEFORE_TRACKING, untracked, Action::DoNotTrack),
        ]
        .map(|(priority, set, action)| Chain {
            hook,
            priority,
            rules: vec![(vec![Test::In(set)], action)],
        })
    };
    let sets = [HOST.1, POD.1].into_iter().flatten();
    Table {
        family,
        name: format!("unproxy-rehearsal-{pid}"),
        sets: sets.map(|it| (it, Vec::new())).collect(),
        chains: [HOST, POD].into_iter().flat_map(chains).collect(),
    }
}
