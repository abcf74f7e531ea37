//! Calico's Felix is to write its rules with the same backend as kube-proxy.

use serde::{Deserialize, Serialize};

use crate::ownership::Mode;

/// By the values of Felix's `nftablesMode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Backend {
    #[serde(rename = "Disabled")]
    Iptables,
    #[serde(rename = "Enabled")]
    Nftables,
}

impl Backend {
    /// `None` stands for no kube-proxy.
    pub fn of(mode: Option<Mode>) -> Self {
        match mode {
            Some(Mode::Nftables) => Self::Nftables,
            _ => Self::Iptables,
        }
    }

    pub fn set_by(value: &str) -> Option<Self> {
        let mut both = [Self::Iptables, Self::Nftables].into_iter();
        both.find(|backend| backend.value().eq_ignore_ascii_case(value))
    }

    pub fn value(self) -> &'static str {
        match self {
            Self::Iptables => "Disabled",
            Self::Nftables => "Enabled",
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Iptables => "iptables",
            Self::Nftables => "nftables",
        }
    }
}

/// Felix changes its backend in a node's batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub to: Backend,
    /// `None` where Felix follows kube-proxy by itself.
    pub edit: Option<Edit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    pub place: Place,
    /// Where a rollback takes it.
    pub from: Backend,
    /// An earlier run has made it.
    pub is_made: bool,
}

/// Where `nftablesMode` is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Place {
    /// In this DaemonSet of kube-system.
    Variable {
        daemon_set: String,
    },
    Configuration {
        api_version: String,
    },
}

/// What shows that a packet is a pod's, and that Felix has judged it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signs {
    /// How the names of the pods' devices begin.
    pub devices: Vec<String>,
    /// The bits of the packet mark that Felix may use, with each backend.
    pub masks: [u32; 2],
}

impl Signs {
    /// The lowest bit of a mask is for a packet that the policies allow.
    pub fn allowed(&self) -> u32 {
        let lowest = self.masks.iter().map(|mask| mask & mask.wrapping_neg());
        lowest.fold(0, |all, bit| all | bit)
    }

    /// Those, and the bits after the fifth: they name the sender of a packet that is on its way
    /// to IPVS, which Felix judges as it leaves.
    pub fn allowed_or_deferred(&self) -> u32 {
        let without_five = |mask: &u32| (0..5).fold(*mask, |rest, _| rest & rest.wrapping_sub(1));
        (self.masks.iter().map(without_five)).fold(self.allowed(), |all, bits| all | bits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_marks_are_those_that_felix_takes_from_its_mask() {
        let signs = |masks| Signs {
            devices: Vec::new(),
            masks,
        };
        let usual = signs([0xffff_0000; 2]);
        assert_eq!(
            (usual.allowed(), usual.allowed_or_deferred()),
            (0x1_0000, 0xffe1_0000)
        );
        assert_eq!(signs([0xff00_0000, 0xffff_0000]).allowed(), 0x0101_0000);
    }
}
