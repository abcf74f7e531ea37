//! How long a starting kube-proxy may take to write its rules, which grows with the cluster.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::releases::NFTABLES_MAPS_ENDPOINTS;

/// Together they allow twice the slowest syncs that upstream reports, which the tests below have.
const FOR_EACH_PORT: Duration = Duration::from_millis(50);
const FOR_EACH_ENDPOINT: Duration = Duration::from_millis(10);
/// About a fifth of the sizes in those reports, at which a sync took a quarter of an hour.
const MANY_PORTS: u32 = 10_000;
const MANY_ENDPOINTS: u32 = 50_000;

/// What kube-proxy writes rules for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClusterSize {
    pub service_ports: u32,
    /// An address counts once for each port of its Service.
    pub endpoints: u32,
}

impl ClusterSize {
    /// On top of `unproxy_wait_timeout`. Only a kube-proxy that never syncs uses it up.
    pub fn time_to_sync(self) -> Duration {
        FOR_EACH_PORT * self.service_ports + FOR_EACH_ENDPOINT * self.endpoints
    }

    /// Why nftables mode of release 1.`minor` is a poor choice at this size, if it is.
    pub fn advice_against_nftables(self, minor: u32) -> Option<String> {
        let (size, report, remedy) = if self.service_ports >= MANY_PORTS {
            (
                format!("{} Service ports", self.service_ports),
                "17 minutes for 44,000 Services (kubernetes/kubernetes#139513)",
                "Time it on one node first, with --limit".to_owned(),
            )
        } else if self.endpoints >= MANY_ENDPOINTS && minor < NFTABLES_MAPS_ENDPOINTS {
            (
                format!("{} endpoints", self.endpoints),
                "up to 20 minutes for 250,000 endpoints (kubernetes/kubernetes#135639)",
                format!("Upgrade to 1.{NFTABLES_MAPS_ENDPOINTS} first, which is faster at that"),
            )
        } else {
            return None;
        };
        Some(format!(
            "with {size}, nftables mode may need minutes for each full sync, and a node learns of \
             no new endpoint meanwhile. Upstream reports {report}. {remedy}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(service_ports: u32, endpoints: u32) -> ClusterSize {
        ClusterSize {
            service_ports,
            endpoints,
        }
    }

    #[test]
    fn the_wait_covers_upstreams_slowest_syncs_twice_and_stays_short_on_a_small_cluster() {
        for (reported, minutes) in [(size(5_006, 250_011), 20), (size(44_125, 44_152), 17)] {
            assert!(reported.time_to_sync().as_secs() > 2 * 60 * minutes);
        }
        assert!(size(50, 200).time_to_sync().as_secs() < 5);
    }

    #[test]
    fn the_advice_goes_by_size_and_release() {
        for (cluster, minor, report) in [
            (size(2_000, 20_000), 33, None),
            (size(5_006, 250_011), 35, Some("#135639")),
            (size(5_006, 250_011), 36, None),
            (size(44_125, 44_152), 36, Some("#139513")),
        ] {
            match (cluster.advice_against_nftables(minor), report) {
                (Some(advice), Some(report)) => assert!(advice.contains(report), "{advice}"),
                (advice, report) => assert_eq!(advice.as_deref(), report),
            }
        }
    }
}
