//! The refusal that the cluster's check and the node's share.

use super::check::{Check, Findings};
use super::some_of;
use crate::ownership::Ranges;

pub fn refuse(ranges: &Ranges, inside: &str, findings: &mut Findings) {
    findings.refuse(
        Check::ServiceAddresses,
        format!(
            "nftables mode drops new connections to each address of the Service range ({}) that no \
             Service has, and that range includes {inside}",
            some_of(&ranges.0)
        ),
        "Use iptables mode, which leaves those addresses alone, or first move the Services to a \
         range of their own",
    );
}
