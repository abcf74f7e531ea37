//! What a node's real connections show. `docs/development/verifying.md` tells how they are counted.

pub mod comparison;
pub mod verdict;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::plugin::HEALTHZ_PORT;
use super::probe::{AddressKind, Origin};
use crate::model::{Portal, TCP};

/// One connection may be a port scan.
const FEWEST_POLLS: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// From any of its addresses, since a change of mode changes which one it uses.
    Host,
    Pod(IpAddr),
    Outside(IpAddr),
    /// Those for whom the node's list had no more room.
    Unnamed,
}

/// Somebody who connects to one address of a Service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    pub source: Source,
    pub portal: Portal,
    /// A node does not tell a load balancer's address from an external one.
    pub kind: AddressKind,
    pub connections: u64,
}

/// New connections to Services, without the probes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub seconds: u64,
    pub seen: u64,
    pub answered: u64,
    /// Of those seen: how many came from clients that the node had no room to list.
    pub unnamed: u64,
}

/// Connections, by who opened them to what.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub listed: BTreeMap<(Portal, Source), u64>,
    /// There was no room even for their destination.
    pub rest: u64,
}

/// All that a node has counted since it began to listen.
#[derive(Clone, Debug, Default)]
pub struct Heard {
    pub seconds: u64,
    pub opened: Tally,
    /// It counts packets, so it can exceed `opened`. It has the answers to the probes too.
    pub answers: Tally,
    /// Those that nothing had taken when they came to kube-proxy's nat rules.
    pub reached: Tally,
    /// Those that no nat rule took at all.
    pub untranslated: Tally,
}

impl Source {
    pub fn origin(self) -> Origin {
        match self {
            Self::Host => Origin::Host,
            Self::Pod(_) => Origin::Pod,
            Self::Outside(_) | Self::Unnamed => Origin::Peer,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Host => out.write_str("the node itself"),
            Self::Pod(address) => write!(out, "pod {address}"),
            Self::Outside(address) => write!(out, "host {address}"),
            Self::Unnamed => out.write_str("more clients than can be listed"),
        }
    }
}

impl Tally {
    pub fn add(&mut self, portal: Portal, source: Source, count: u64) {
        *self.listed.entry((portal, source)).or_default() += count;
    }

    fn since(mut self, past: &Self) -> Self {
        self.listed.retain(|&(portal, source), count| {
            *count = count.saturating_sub(past.of(portal, source));
            *count > 0
        });
        self.rest = self.rest.saturating_sub(past.rest);
        self
    }

    fn of(&self, portal: Portal, source: Source) -> u64 {
        self.listed.get(&(portal, source)).copied().unwrap_or(0)
    }

    fn sources(&self, portal: Portal) -> impl Iterator<Item = (Source, u64)> {
        let all = (portal, Source::Host)..=(portal, Source::Unnamed);
        self.listed.range(all).map(|(key, count)| (key.1, *count))
    }

    pub fn to(&self, portal: Portal) -> u64 {
        self.sources(portal).map(|(_, count)| count).sum()
    }

    pub fn portals(&self) -> BTreeSet<Portal> {
        self.listed.keys().map(|(portal, _)| *portal).collect()
    }
}

impl Heard {
    pub fn since(self, past: &Self) -> Self {
        Self {
            seconds: self.seconds,
            opened: self.opened.since(&past.opened),
            answers: self.answers.since(&past.answers),
            reached: self.reached.since(&past.reached),
            untranslated: self.untranslated.since(&past.untranslated),
        }
    }

    fn answered(&self, portal: Portal, source: Source) -> u64 {
        let mut answers = self.answers.of(portal, source);
        if source == Source::Unnamed {
            // The list of answers may have had room for a client that the other had not.
            let all = self.answers.sources(portal);
            let unlisted = all.filter(|it| it.0 == source || self.opened.of(portal, it.0) == 0);
            answers = unlisted.map(|(_, count)| count).sum();
        }
        answers.min(self.opened.of(portal, source))
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts {
            seconds: self.seconds,
            seen: self.opened.rest,
            answered: self.answers.rest.min(self.opened.rest),
            unnamed: self.opened.rest,
        };
        for (&(portal, source), opened) in &self.opened.listed {
            if !is_healthz(portal) {
                counts.seen += opened;
                counts.answered += self.answered(portal, source);
                counts.unnamed += if source == Source::Unnamed {
                    *opened
                } else {
                    0
                };
            }
        }
        counts
    }

    /// The connections that kube-proxy served. A Service without endpoints passes its nat rules
    /// untranslated, and so does all that IPVS is going to take.
    pub fn served_by_kube_proxy(&self, ipvs_serves: impl Fn(Portal) -> bool) -> Tally {
        let mut served = self.reached.portals();
        served.retain(|&it| self.reached.to(it) > self.untranslated.to(it) || ipvs_serves(it));
        let mut tally = self.reached.clone();
        tally.listed.retain(|key, _| served.contains(&key.0));
        tally
    }

    /// The other hosts that keep asking for the node's health.
    pub fn pollers(&self) -> BTreeSet<IpAddr> {
        let polls = self.opened.listed.keys().filter(|&&(portal, source)| {
            is_healthz(portal) && self.answered(portal, source) >= FEWEST_POLLS
        });
        let outside = |&(_, source): &(_, Source)| match source {
            Source::Outside(address) => Some(address),
            _ => None,
        };
        polls.filter_map(outside).collect()
    }
}

/// By how many seconds ago each of a host's connections ended. One that has missed two turns has
/// been pointed elsewhere.
pub fn still_polls(ages: &[u32]) -> bool {
    const ROUNDING: u32 = 2;
    let (Some(newest), Some(oldest)) = (ages.iter().min(), ages.iter().max()) else {
        return false;
    };
    let turns = ages.len() as u32 - 1;
    ages.len() as u64 >= FEWEST_POLLS && *newest <= 2 * (oldest - newest) / turns + ROUNDING
}

pub fn is_healthz(portal: Portal) -> bool {
    (portal.protocol, portal.port) == (TCP, HEALTHZ_PORT)
}

/// So few that the results of all nodes fit in one call. No address loses its last client to a busier one.
pub fn busiest(mut clients: Vec<Client>) -> Vec<Client> {
    const MOST: usize = 50;
    clients.sort_by_key(|it| Reverse(it.connections));
    let mut listed = BTreeMap::<_, usize>::new();
    clients.sort_by_cached_key(|client| {
        let place = listed.entry(client.portal).or_default();
        *place += 1;
        *place
    });
    clients.truncate(MOST);
    clients
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn portal(port: u16) -> Portal {
        Portal {
            address: [10, 96, 0, 1].into(),
            protocol: TCP,
            port,
        }
    }

    /// Each word is a source and a count, such as `p1*3` for three connections of the first pod, to
    /// port 80 unless `:PORT` follows. `h` is the host, `o1` is outside, and `u` is unnamed.
    pub fn tally(words: &str) -> Tally {
        let mut tally = Tally::default();
        for word in words.split_whitespace() {
            let (word, port) = word.split_once(':').unwrap_or((word, "80"));
            let (name, count) = word.split_once('*').unwrap_or((word, "1"));
            let address = [10, 0, 0, name[1..].parse().unwrap_or(0)].into();
            let source = match &name[..1] {
                "h" => Source::Host,
                "p" => Source::Pod(address),
                "o" => Source::Outside(address),
                _ => Source::Unnamed,
            };
            let port = port.parse().unwrap();
            tally.add(portal(port), source, count.parse().unwrap());
        }
        tally
    }

    pub fn heard(opened: &str, answers: &str) -> Heard {
        Heard {
            seconds: 10,
            opened: tally(opened),
            answers: tally(answers),
            ..Heard::default()
        }
    }

    #[test]
    fn the_counts_leave_out_health_checks_and_the_answers_to_probes() {
        let counts = heard("p1*3 o1*2 o2*9:10256", "p1*5 h*4 o2*9:10256").counts();
        assert_eq!((counts.seen, counts.answered, counts.unnamed), (5, 3, 0));
        let counts = heard("p1 u*7", "p1 p2*2 u*4").counts();
        assert_eq!((counts.seen, counts.answered, counts.unnamed), (8, 7, 7));
    }

    #[test]
    fn kube_proxy_served_what_it_translated_or_left_to_ipvs() {
        let heard = Heard {
            reached: tally("p1*2:1 p1*2:2 p1*2:3 p1*2:4"),
            untranslated: tally("u*1:2 u*2:3 u*2:4"),
            ..Heard::default()
        };
        let served = heard.served_by_kube_proxy(|it| it.port == 4);
        assert_eq!(served.portals(), [1, 2, 4].map(portal).into());
    }

    #[test]
    fn a_poller_is_another_host_that_got_an_answer_more_than_once() {
        let opened = "h*9:10256 p1*9:10256 o1:10256 o2*9:10256 o3*2:10256 o4*9";
        let answers = "h*9:10256 p1*9:10256 o1*4:10256 o3*2:10256 o4*9";
        let expected = IpAddr::from([10, 0, 0, 3]);
        assert_eq!(heard(opened, answers).pollers(), [expected].into());
    }

    #[test]
    fn a_poller_that_has_missed_two_turns_has_stopped() {
        assert!(still_polls(&[25, 55, 85]) && still_polls(&[0, 0]));
        assert!(!still_polls(&[25, 30, 35]) && !still_polls(&[0]) && !still_polls(&[]));
    }

    #[test]
    fn a_crowd_at_one_service_hides_no_other() {
        let client = |number: u8, port, connections| Client {
            source: Source::Outside([10, 0, 0, number].into()),
            portal: portal(port),
            kind: AddressKind::Cluster,
            connections,
        };
        let crowd = (0..200).map(|it| client(it, 80, 100));
        let kept = busiest(crowd.chain([client(1, 81, 1)]).collect());
        assert_eq!((kept.len(), kept[1].portal.port), (50, 81));
    }
}
