//! What the purges did on a node, or in check mode would do.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::ansible::Kept;

/// After a failure, as much as was done.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PurgeSummary {
    pub changed: bool,
    pub removed: BTreeMap<String, usize>,
    pub kept: Vec<Kept>,
    pub connections: Connections,
    pub backups: Vec<String>,
    #[serde(skip)]
    pub error: Option<String>,
}

/// Those that were open through kube-proxy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Connections {
    /// All that survive, the carried ones among them.
    pub kept: usize,
    /// Out of IPVS.
    pub carried: usize,
    pub lost: usize,
}

impl AddAssign for Connections {
    fn add_assign(&mut self, more: Self) {
        self.kept += more.kept;
        self.carried += more.carried;
        self.lost += more.lost;
    }
}
