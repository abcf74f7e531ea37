//! Whether the clients that were answered before a change are answered after it.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Heard, Source, is_healthz};
use crate::model::Portal;
use crate::rollout::probe::{AddressKind, Origin};
use crate::rollout::some_of;

/// One packet can be lost.
const FEWEST_UNANSWERED: u64 = 2;
/// A client that is new may be one that was always shut out, such as a port scanner.
const FEWEST_STRANGERS: usize = 3;

/// One kind of source, and one address of a Service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Group {
    origin: Origin,
    portal: Portal,
    /// Those whose connections were answered, but for a few.
    steady: BTreeSet<Source>,
    connections: u64,
    /// It answered many outside clients and refused none, so a new one expects an answer too.
    is_public: bool,
}

/// Who was answered before the change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    seconds: u64,
    groups: Vec<Group>,
}

/// A group of which no new connection has been answered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unanswered {
    pub origin: Origin,
    pub portal: Portal,
    /// Some of its clients.
    pub sources: Vec<Source>,
    pub connections: u64,
}

/// A group that has stayed unanswered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Silence {
    pub group: Unanswered,
    pub kind: AddressKind,
    /// Nothing on the node sent its connections on to an endpoint, so no pod and no policy is the cause.
    pub is_unserved: bool,
}

impl Baseline {
    pub fn of(heard: &Heard) -> Self {
        let mut groups = Vec::new();
        for portal in heard.opened.portals() {
            for origin in [Origin::Host, Origin::Pod, Origin::Peer] {
                let own = heard.opened.sources(portal);
                let (steady, others): (Vec<_>, Vec<_>) = own
                    .filter(|(source, _)| source.origin() == origin)
                    .partition(|(source, opened)| {
                        heard.answered(portal, *source) * 10 >= opened * 9
                    });
                if !steady.is_empty() && !is_healthz(portal) {
                    groups.push(Group {
                        origin,
                        portal,
                        connections: steady.iter().map(|(_, opened)| opened).sum(),
                        is_public: origin == Origin::Peer
                            && others.is_empty()
                            && steady.len() >= FEWEST_STRANGERS,
                        steady: steady.into_iter().map(|(source, _)| source).collect(),
                    });
                }
            }
        }
        Self {
            seconds: heard.seconds,
            groups,
        }
    }

    /// Whether a group that usually connects within `time` has not been answered yet.
    pub fn awaits_more(&self, time: Duration, since: &Heard) -> bool {
        self.groups.iter().any(|group| {
            let is_frequent = group.connections as f64 * time.as_secs_f64() >= self.seconds as f64;
            is_frequent && !group.is_answered(since)
        })
    }

    /// Any answer to the same kind of source clears a group, since a NetworkPolicy or one dead
    /// endpoint keeps only some of its connections from an answer.
    pub fn unanswered(&self, since: &Heard) -> Vec<Unanswered> {
        let silent = self.groups.iter().filter(|it| !it.is_answered(since));
        silent.filter_map(|it| it.unanswered(since)).collect()
    }

    /// For groups whose silence has turned out to have another cause.
    pub fn forget(&mut self, silent: &[Silence]) {
        for Silence { group, .. } in silent {
            let gone = (group.origin, group.portal);
            self.groups.retain(|it| (it.origin, it.portal) != gone);
        }
    }
}

impl Group {
    fn is_answered(&self, since: &Heard) -> bool {
        has_answers(since, self.origin, self.portal) || since.answers.rest > 0
    }

    fn unanswered(&self, since: &Heard) -> Option<Unanswered> {
        const MOST_NAMED: usize = 5;
        let own = since.opened.sources(self.portal);
        let (mut counted, strangers): (Vec<_>, Vec<_>) = own
            .filter(|(source, _)| source.origin() == self.origin)
            .partition(|(source, _)| self.steady.contains(source));
        if self.is_public && strangers.len() >= FEWEST_STRANGERS {
            counted.extend(strangers);
        }
        (!counted.is_empty()).then(|| Unanswered {
            origin: self.origin,
            portal: self.portal,
            sources: counted.iter().map(|it| it.0).take(MOST_NAMED).collect(),
            connections: counted.iter().map(|it| it.1).sum(),
        })
    }
}

fn has_answers(heard: &Heard, origin: Origin, portal: Portal) -> bool {
    let mut answered = heard.answers.sources(portal);
    answered.any(|(source, _)| source.origin() == origin || source == Source::Unnamed)
        || heard.answered(portal, Source::Unnamed) > 0
}

impl Unanswered {
    /// Whether there are too many for chance.
    pub fn is_telling(&self) -> bool {
        self.connections >= FEWEST_UNANSWERED
    }

    pub fn is_answered_in(&self, heard: &Heard) -> bool {
        has_answers(heard, self.origin, self.portal)
    }
}

impl fmt::Display for Unanswered {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (count, sources) = (self.connections, some_of(&self.sources));
        write!(out, "{count} connections of {sources} to {}", self.portal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::traffic::tests::heard;

    #[test]
    fn only_the_silence_of_those_who_were_answered_tells() {
        let all = "o1 o2 o3";
        for (case, before, opened, answers, tells) in [
            ("a lost client", ("p1*5", "p1*5"), "p1*2", "", true),
            (
                "beside a served kind",
                ("o1 h", "o1 h"),
                "o1*2 h",
                "h",
                true,
            ),
            ("the public", (all, all), "o4 o5 o6", "", true),
            ("still served", ("p1*5", "p1*5"), "p1*9", "p1", false),
            ("one lost packet", ("p1*5", "p1*5"), "p1", "", false),
            ("a client that has ended", ("p1*5", "p1*5"), "", "", false),
            ("an old policy", ("p1 p2*5", "p1"), "p2*5", "", false),
            (
                "a policy for some endpoints",
                ("p1*8", "p1*4"),
                "p1*3",
                "",
                false,
            ),
            (
                "a new policy for one pod",
                ("p1 p2", "p1 p2"),
                "p1*5 p2",
                "p2",
                false,
            ),
            (
                "new pods under a policy",
                ("p1 p2 p3", "p1 p2 p3"),
                "p4 p5 p6",
                "",
                false,
            ),
            ("a port scan", (all, all), "o9*50 o9:81", "", false),
            (
                "scans of a guarded Service",
                ("o1 o2 o3 o7", all),
                "o4 o5 o6",
                "",
                false,
            ),
            ("datagrams that go one way", ("p1*5", ""), "p1*5", "", false),
            ("a full list", ("p1*5", "p1*5"), "p1*5", "u", false),
            (
                "a health check",
                ("o1:10256", "o1:10256"),
                "o1*5:10256",
                "",
                false,
            ),
        ] {
            let baseline = Baseline::of(&heard(before.0, before.1));
            let found = baseline.unanswered(&heard(opened, answers));
            assert_eq!(found.iter().any(Unanswered::is_telling), tells, "{case}");
        }
    }

    #[test]
    fn only_frequent_clients_are_waited_for() {
        let baseline = Baseline::of(&heard("p1*10 o1", "p1*10 o1"));
        let awaits = |seconds, answers| {
            baseline.awaits_more(Duration::from_secs(seconds), &heard(answers, answers))
        };
        assert!(awaits(1, "o1") && awaits(10, "p1"));
        assert!(!awaits(1, "p1") && !awaits(10, "p1 o1"));
        assert!(!Baseline::default().awaits_more(Duration::MAX, &heard("", "")));
    }
}
