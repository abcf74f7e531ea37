//! The Lease that lets one run at a time change the cluster. It ends by itself after a kill.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{ApiKind, NAMESPACE, Object, ObjectRef};

const LEASE: ApiKind = ApiKind::new("Lease", "coordination.k8s.io/v1", "leases");
/// By how many seconds the clocks of two API servers may differ.
const CLOCK_SKEW: i64 = 30;

pub fn target() -> ObjectRef {
    LEASE.in_system("unproxy-rollout")
}

/// One run's wish to have the Lease, or to keep it.
#[derive(Clone, Debug, Default)]
pub struct Claim {
    pub id: String,
    pub seconds: u64,
    /// A holder that the controller knows to be dead.
    pub replaces: Option<String>,
    /// The operator says that any holder is to give way.
    pub takes_over: bool,
}

#[derive(Debug, PartialEq)]
pub struct Denial {
    pub holder: String,
    seconds_left: i64,
}

/// Who has it, unless their time is up.
pub fn holder(lease: &Value, now: i64) -> Option<Denial> {
    let renewed = lease.text("/spec/renewTime").parse::<Timestamp>().ok()?;
    let duration = lease.at("/spec/leaseDurationSeconds").as_i64()?;
    let seconds_left = renewed.as_second() + duration - now;
    let holder = lease.text("/spec/holderIdentity").to_owned();
    // One that was renewed in the future was written by a wrong clock, and might last for days.
    (1..=duration + CLOCK_SKEW)
        .contains(&seconds_left)
        .then_some(Denial {
            holder,
            seconds_left,
        })
}

impl Claim {
    pub fn is_holder(&self, lease: &Value) -> bool {
        lease.text("/spec/holderIdentity") == self.id
    }

    /// The Lease as it is to be written.
    pub fn take(&self, found: Option<Value>, now: i64) -> Result<Value, Denial> {
        if let Some(denial) = found.as_ref().and_then(|it| holder(it, now))
            && denial.holder != self.id
            && self.replaces.as_ref() != Some(&denial.holder)
            && !self.takes_over
        {
            return Err(denial);
        }
        let mut lease = found.unwrap_or_else(|| {
            let metadata = json!({"name": target().name, "namespace": NAMESPACE});
            json!({"apiVersion": LEASE.api_version, "kind": LEASE.name, "metadata": metadata})
        });
        lease["spec"] = json!({
            "holderIdentity": self.id,
            "leaseDurationSeconds": self.seconds,
            "renewTime": format!("{:.6}", Timestamp::from_second(now).unwrap_or_default()),
        });
        Ok(lease)
    }
}

impl std::fmt::Display for Denial {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            out,
            "another run is changing kube-proxy: {} holds {}, for {} s more unless it renews it",
            self.holder,
            target(),
            self.seconds_left
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_run_at_a_time_and_a_dead_one_not_for_long() {
        let claim = |id: &str, replaces: Option<&str>| Claim {
            id: id.into(),
            seconds: 60,
            replaces: replaces.map(Into::into),
            takes_over: false,
        };
        let taking_over = Claim {
            takes_over: true,
            ..claim("b", None)
        };
        let lease = claim("a", None).take(None, 1000).ok();
        for (claim, now, is_granted) in [
            (claim("b", None), 1059, false),
            (claim("b", Some("c")), 1059, false),
            (claim("b", Some("a")), 1059, true),
            (taking_over, 1059, true),
            (claim("b", None), 1060, true),
            (claim("a", None), 1001, true),
            (claim("b", None), 990, false),
            (claim("b", None), 900, true),
        ] {
            let taken = claim.take(lease.clone(), now);
            assert_eq!(taken.is_ok(), is_granted, "{claim:?} {now}");
        }
    }
}
