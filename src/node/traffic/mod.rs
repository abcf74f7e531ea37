//! Listening to a node's real connections. The kernel counts them between the tasks of a run, so no
//! process of ours stays on the node.

mod recall;
mod scene;
mod table;

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::observe::look_at_entrances;
use super::records;
use super::retry::while_busy;
use crate::kernel::modules;
use crate::ownership::{Policy, Ranges};
use crate::rollout::traffic::comparison::{Baseline, Silence, Unanswered};
use crate::rollout::traffic::{Client, Heard, busiest};
pub use recall::{Recalled, recall};
use scene::{Portals, Replacement, Sources};

const RECORD: records::Kind = records::Kind {
    name: "traffic",
    format: 1,
};
const PATIENCE: Duration = Duration::from_secs(30);
/// Before it, a nat chain of nftables keeps iptables' nat table from seeing any connection.
const OLDEST_KERNEL: (u32, u32) = (4, 18);
const BETWEEN_READINGS: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
struct Record {
    began: SystemTime,
    /// Kept, since kube-proxy's rules no longer list them after a purge.
    portals: Portals,
    baseline: Baseline,
}

/// How long a comparison takes.
#[derive(Clone, Copy)]
pub struct Timing {
    /// For the clients that usually connect within this time.
    pub window: Duration,
    /// For a second connection, where the first has got no answer.
    pub longest: Duration,
    /// For a late answer.
    pub grace: Duration,
}

/// Dropping it ends nothing. Only `stop` does.
pub struct Listener {
    record: Record,
    /// What the kernel has counted, and is not to be heard again.
    past: Heard,
    sources: Sources,
    replacement: Replacement,
}

/// Who would lose a Service with kube-proxy.
#[derive(Debug, Default)]
pub struct Reliance {
    pub clients: Vec<Client>,
    /// Why there may be more.
    pub blind_spots: BTreeSet<String>,
}

impl Listener {
    /// For the addresses that kube-proxy serves now. It takes the place of any earlier one.
    /// `None` where it serves none.
    pub fn start(pods: &Ranges) -> Result<Option<Self>> {
        stop()?;
        ensure!(
            modules::is_at_least(OLDEST_KERNEL),
            "it needs Linux 4.18 or later"
        );
        let (seen, _) = while_busy(PATIENCE, || look_at_entrances(&Policy::default()))?;
        let record = Record {
            began: SystemTime::now(),
            portals: Portals::of(&seen.node),
            baseline: Baseline::default(),
        };
        drop(seen);
        if !record.portals.has_services() {
            return Ok(None);
        }
        let mut listener = Self::of(record, pods)?;
        if let Err(error) = listener.restart() {
            stop()?;
            return Err(error);
        }
        Ok(Some(listener))
    }

    /// `None` if none was started, or if a reboot or another program has ended it.
    pub fn resume(pods: &Ranges) -> Result<Option<Self>> {
        let record = RECORD.read::<Record>()?;
        let tables = BTreeSet::from_iter(table::find()?);
        let record = record.filter(|it| it.portals.families() == tables);
        record.map(|it| Self::of(it, pods)).transpose()
    }

    fn of(record: Record, pods: &Ranges) -> Result<Self> {
        Ok(Self {
            record,
            past: Heard::default(),
            sources: Sources::find(pods)?,
            replacement: Replacement::find()?,
        })
    }

    /// Counts from zero, for the same addresses.
    pub fn restart(&mut self) -> Result<()> {
        table::write(&self.record.portals.all().collect())?;
        (self.record.began, self.past) = (SystemTime::now(), Heard::default());
        RECORD.write(&self.record)
    }

    /// As `restart`, for a caller that cannot wait for a transaction: an old kernel checks every table in one.
    pub fn disregard_the_past(&mut self) -> Result<()> {
        self.past = table::read(|it| self.sources.of(it))?;
        Ok(())
    }

    /// Waits until it has listened for `time` in all.
    pub fn heard_in(&self, time: Duration) -> Result<Heard> {
        sleep(time.saturating_sub(self.elapsed()));
        Ok(Heard {
            seconds: self.elapsed().as_secs(),
            ..table::read(|it| self.sources.of(it))?.since(&self.past)
        })
    }

    fn elapsed(&self) -> Duration {
        self.record.began.elapsed().unwrap_or_default()
    }

    pub fn reliance(&self, heard: &Heard) -> Result<Reliance> {
        let in_ipvs = scene::served_by_ipvs(heard.reached.portals())?;
        let served = heard.served_by_kube_proxy(|it| in_ipvs.contains(&it));
        let mut found = Reliance::default();
        for client in self.record.portals.clients(&served) {
            match self.replacement.may_serve_later(&client) {
                Some(reason) => drop(found.blind_spots.insert(reason)),
                None => found.clients.push(client),
            }
        }
        found.clients = busiest(found.clients);
        Ok(found)
    }

    /// What later comparisons go by.
    pub fn keep_as_baseline(&mut self, heard: &Heard) -> Result<()> {
        self.record.baseline = Baseline::of(heard);
        RECORD.write(&self.record)
    }

    /// Listens to what has come since the last `restart`, until it can tell. An idle node takes no time.
    pub fn compare(&self, timing: Timing) -> Result<(Heard, Vec<Silence>)> {
        let (start, baseline) = (Instant::now(), &self.record.baseline);
        loop {
            let heard = self.heard_in(Duration::ZERO)?;
            let mut unanswered = baseline.unanswered(&heard);
            let is_open = !unanswered.is_empty() && start.elapsed() < timing.longest
                || start.elapsed() < timing.window && baseline.awaits_more(timing.window, &heard);
            unanswered.retain(Unanswered::is_telling);
            if !unanswered.is_empty() {
                let heard = self.await_answers(&unanswered, timing.grace)?;
                unanswered.retain(|it| !it.is_answered_in(&heard));
                if !unanswered.is_empty() {
                    let silences = self.explain(unanswered, &heard)?;
                    return Ok((heard, silences));
                }
            }
            if !is_open {
                return Ok((heard, Vec::new()));
            }
            sleep(BETWEEN_READINGS);
        }
    }

    /// With kube-proxy's rules attached again: those of `silent` that are answered within `time`,
    /// and so need the rules. No later comparison has the others.
    pub fn blame(&mut self, mut silent: Vec<Silence>, time: Duration) -> Result<Vec<Silence>> {
        let groups = Vec::from_iter(silent.iter().map(|it| it.group.clone()));
        let heard = self.await_answers(&groups, time)?;
        self.record.baseline.forget(&silent);
        silent.retain(|it| it.group.is_answered_in(&heard));
        Ok(silent)
    }

    fn await_answers(&self, groups: &[Unanswered], time: Duration) -> Result<Heard> {
        let start = Instant::now();
        loop {
            let heard = self.heard_in(Duration::ZERO)?;
            if start.elapsed() >= time || groups.iter().all(|it| it.is_answered_in(&heard)) {
                return Ok(heard);
            }
            sleep(BETWEEN_READINGS);
        }
    }

    fn explain(&self, groups: Vec<Unanswered>, heard: &Heard) -> Result<Vec<Silence>> {
        let in_ipvs = scene::listed_in_ipvs()?;
        let explain = |group: Unanswered| Silence {
            kind: self.record.portals.kind(group.portal),
            is_unserved: heard.untranslated.to(group.portal) >= group.connections
                && !in_ipvs.contains(&group.portal)
                && self.replacement.behind_netfilter(group.origin).is_none(),
            group,
        };
        Ok(groups.into_iter().map(explain).collect())
    }
}

pub fn is_listening() -> bool {
    table::find().is_ok_and(|it| !it.is_empty())
}

/// Returns whether there was anything to remove.
pub fn stop() -> Result<bool> {
    let tables = table::find()?;
    tables.iter().copied().try_for_each(table::delete)?;
    RECORD.remove()?;
    Ok(!tables.is_empty())
}
