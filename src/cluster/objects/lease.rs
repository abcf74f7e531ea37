//! The Lease that lets one run at a time change the cluster. It ends by itself after a kill.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Kind, NAMESPACE, Object, Target};

const LEASE: Kind = Kind::new("Lease", "coordination.k8s.io/v1", "leases");

pub fn target() -> Target {
    LEASE.in_system("unproxy-rollout")
}

/// One run's wish to have the Lease, or to keep it.
#[derive(Clone, Debug, Default)]
pub struct Claim {
    pub id: String,
    pub seconds: u64,
    /// It had the Lease at its last step, so any other holder since then may have moved its nodes.
    pub renews: bool,
    /// A holder that the controller knows to be dead.
    pub replaces: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Denial {
    Held { holder: String, seconds_left: i64 },
    Lost,
}

/// Who has it, unless their time is up.
pub fn holder(lease: &Value, now: i64) -> Option<Denial> {
    let renewed = lease.text("/spec/renewTime").parse::<Timestamp>().ok()?;
    let seconds_left = renewed.as_second() + lease.at("/spec/leaseDurationSeconds").as_i64()? - now;
    let holder = lease.text("/spec/holderIdentity").to_owned();
    (seconds_left > 0).then_some(Denial::Held {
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
        if !found.as_ref().is_some_and(|it| self.is_holder(it)) {
            match found.as_ref().and_then(|it| holder(it, now)) {
                _ if self.renews => return Err(Denial::Lost),
                Some(Denial::Held { holder, .. }) if self.replaces.as_ref() == Some(&holder) => {}
                Some(denial) => return Err(denial),
                None => {}
            }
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
        match self {
            Self::Held {
                holder,
                seconds_left,
            } => write!(
                out,
                "another run is changing kube-proxy: {holder} holds {}, for {seconds_left} s more unless it renews it",
                target()
            ),
            Self::Lost => write!(
                out,
                "another run has taken {} since this one's last step",
                target()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_run_at_a_time_and_a_dead_one_not_for_long() {
        let claim = |id: &str, renews, replaces: &str| Claim {
            id: id.into(),
            seconds: 60,
            renews,
            replaces: Some(replaces.into()),
        };
        let lease = claim("a", false, "").take(None, 1000).ok();
        let held = || {
            Some(Denial::Held {
                holder: "a".into(),
                seconds_left: 1,
            })
        };
        for (claim, found, now, denial) in [
            (claim("b", false, ""), &lease, 1059, held()),
            (claim("b", false, "c"), &lease, 1059, held()),
            (claim("b", false, "a"), &lease, 1059, None),
            (claim("b", false, ""), &lease, 1060, None),
            (claim("a", true, ""), &lease, 9999, None),
            (claim("b", true, ""), &lease, 9999, Some(Denial::Lost)),
            (claim("a", true, ""), &None, 1001, Some(Denial::Lost)),
        ] {
            assert_eq!(
                claim.take(found.clone(), now).err(),
                denial,
                "{claim:?} {now}"
            );
        }
    }
}
