//! The one table of checks, and what they find.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Where a check can be skipped: nowhere, in `unproxy_skip_checks`, or in a cluster module's
/// `skip_checks`.
const NEVER: u8 = 0;
const ROLES: u8 = 1;
const REMOVE: u8 = 2;
const SWITCH: u8 = 4;

macro_rules! checks {
    ($($check:ident = $name:literal, $skipped:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Check {
            $(#[serde(rename = $name)] $check,)*
        }

        const TABLE: &[(&str, u8)] = &[$(($name, $skipped)),*];
    };
}

// Refusals are listed in this order. The tests below hold the manual and the roles to it.
checks! {
    Interrupted = "interrupted", NEVER;
    Settings = "settings", NEVER;
    Lock = "lock", NEVER;
    Machine = "machine", NEVER;
    Nodes = "nodes", NEVER;
    Node = "node", NEVER;
    Permissions = "permissions", NEVER;
    Rollout = "rollout", NEVER;
    Backup = "backup", NEVER;
    Rehearsal = "rehearsal", NEVER;
    Replacement = "replacement", ROLES | REMOVE | SWITCH;
    Owner = "owner", ROLES | REMOVE | SWITCH;
    Dependents = "dependents", ROLES | REMOVE;
    Version = "version", ROLES | REMOVE | SWITCH;
    Inventory = "inventory", ROLES;
    AcceptRules = "accept_rules", ROLES;
    ForeignIpvs = "foreign_ipvs", ROLES | REMOVE;
    Hairpin = "hairpin", ROLES | REMOVE;
    Kernel = "kernel", ROLES;
    Probe = "probe", ROLES;
    HostPorts = "host_ports", ROLES;
    InputRules = "input_rules", ROLES;
    StrictArp = "strict_arp", ROLES | SWITCH;
    NodeLocalDns = "node_local_dns", ROLES | SWITCH;
    NodePorts = "node_ports", ROLES;
    ServiceRoute = "service_route", ROLES;
    Gap = "gap", ROLES | SWITCH;
    ModeSettings = "mode_settings", ROLES | SWITCH;
    ServiceAddresses = "service_addresses", ROLES | REMOVE | SWITCH;
    Scheduling = "scheduling", ROLES;
    Connections = "connections", ROLES;
    Clients = "clients", ROLES;
    HealthChecks = "health_checks", ROLES;
    SavedRules = "saved_rules", ROLES;
    ConntrackLimit = "conntrack_limit", ROLES | REMOVE;
    InvalidPackets = "invalid_packets", ROLES;
}

/// A list that a constant can hold: the first `count` of `names`.
struct Names {
    names: [&'static str; TABLE.len()],
    count: usize,
}

impl Names {
    const fn skipped_in(place: u8) -> Self {
        let (mut names, mut count, mut row) = ([""; TABLE.len()], 0, 0);
        while row < TABLE.len() {
            if TABLE[row].1 & place != 0 {
                names[count] = TABLE[row].0;
                count += 1;
            }
            row += 1;
        }
        Self { names, count }
    }

    const fn list(&'static self) -> &'static [&'static str] {
        self.names.split_at(self.count).0
    }
}

impl Check {
    pub const SKIPPABLE: &[&str] = Names::list(&const { Names::skipped_in(ROLES) });
    pub const SKIPPABLE_IN_REMOVE: &[&str] = Names::list(&const { Names::skipped_in(REMOVE) });
    pub const SKIPPABLE_IN_SWITCH: &[&str] = Names::list(&const { Names::skipped_in(SWITCH) });

    pub fn name(self) -> &'static str {
        TABLE[self as usize].0
    }

    pub fn is_among(self, skipped: &[impl AsRef<str>]) -> bool {
        skipped.iter().any(|it| it.as_ref() == self.name())
    }
}

/// A reason not to go on. Neither sentence ends in a full stop.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Refusal {
    pub check: Check,
    pub problem: String,
    pub remedy: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (check, remedy) = (self.check.name(), &self.remedy);
        write!(
            out,
            "[{check}] {}. {remedy}.",
            self.problem.trim_end_matches('.')
        )
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    pub refusals: Vec<Refusal>,
    pub warnings: Vec<String>,
}

impl FromIterator<Self> for Findings {
    fn from_iter<T: IntoIterator<Item = Self>>(parts: T) -> Self {
        let mut all = Self::default();
        parts.into_iter().for_each(|it| all.extend(it));
        all
    }
}

impl Findings {
    pub fn refuse(&mut self, check: Check, problem: impl Into<String>, remedy: impl Into<String>) {
        let refusal = Refusal {
            check,
            problem: problem.into(),
            remedy: remedy.into(),
        };
        if !self.refusals.contains(&refusal) {
            self.refusals.push(refusal);
        }
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        let warning = warning.into();
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn extend(&mut self, other: Self) {
        for refusal in other.refusals {
            self.refuse(refusal.check, refusal.problem, refusal.remedy);
        }
        other.warnings.into_iter().for_each(|it| self.warn(it));
    }

    pub fn skip(&mut self, skipped: &[impl AsRef<str>]) {
        self.refusals.retain(|it| !it.check.is_among(skipped));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn read(path: &str) -> String {
        std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    /// The words between `open` and `close`.
    fn quoted<'a>(text: &'a str, open: &str, close: char) -> BTreeSet<&'a str> {
        let pieces = text.split(open).skip(1);
        pieces
            .filter_map(|it| Some(it.split_once(close)?.0))
            .collect()
    }

    fn set(names: &[&'static str]) -> BTreeSet<&'static str> {
        names.iter().copied().collect()
    }

    #[test]
    fn the_manual_has_a_row_for_each_check_and_says_which_can_be_skipped() {
        let page = read("docs/checks.md");
        let (skippable, fixed) = page.split_once("## Checks that cannot be skipped").unwrap();
        assert_eq!(quoted(skippable, "\n| `", '`'), set(Check::SKIPPABLE));
        let never = TABLE.iter().filter(|it| it.1 == NEVER).map(|it| it.0);
        assert_eq!(quoted(fixed, "\n| `", '`'), never.collect());
    }

    #[test]
    fn the_roles_argument_spec_lists_what_can_be_skipped() {
        let specs = crate::yaml::parse(&read("roles/rollout/meta/argument_specs.yml")).unwrap();
        let option = &specs["argument_specs"]["settings"]["options"]["unproxy_skip_checks"];
        let listed = option["description"][0].as_str().unwrap();
        assert_eq!(quoted(listed, "C(", ')'), set(Check::SKIPPABLE));
    }

    #[test]
    fn a_cluster_modules_manual_explains_each_check_that_it_can_skip() {
        for (module, names) in [
            ("remove", Check::SKIPPABLE_IN_REMOVE),
            ("switch", Check::SKIPPABLE_IN_SWITCH),
        ] {
            let manual = read(&format!("plugins/modules/kube_proxy_{module}.py"));
            let (_, option) = manual.split_once("\n  skip_checks:").unwrap();
            let (description, _) = option.split_once("\n    type:").unwrap();
            assert_eq!(quoted(description, "- V(", ')'), set(names), "{module}");
        }
    }
}
