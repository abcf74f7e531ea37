//! What a plan is made of.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use crate::cluster::checks::replacement::StalePod;
use crate::cluster::objects::rollout::Rollout;
use crate::cluster::objects::{EVICTION, NODE, ObjectRef, POD};
use crate::rollout::progress::Progress;
use crate::rollout::some_of;

pub type Names = BTreeSet<String>;

/// Makes the wanted object from the one that exists at the moment of writing.
pub type Edit = Box<dyn Fn(Option<Value>) -> Result<Value>>;

pub enum Step {
    Write {
        target: ObjectRef,
        /// RBAC's word: `create` or `update`.
        verb: &'static str,
        what: Option<String>,
        change: Edit,
    },
    Delete(ObjectRef),
    Mark {
        node: String,
        rollout: Rollout,
        progress: Progress,
    },
    Await {
        daemon_set: &'static str,
        nodes: Names,
        until: Pods,
    },
    /// Marks each node for the other DaemonSet as soon as this one's pod is gone from it: two
    /// modes at once would undo each other's work, and one slow node must not hold up the rest.
    Swap {
        daemon_set: &'static str,
        nodes: Names,
        then: Progress,
    },
    /// Spares kube-proxy's pods the restart that taking our node affinity out would bring.
    KeepPods,
    Cordon {
        node: String,
        cordoned: bool,
    },
    Evict {
        nodes: Names,
        timeout: Duration,
    },
    Restart(Vec<StalePod>),
    /// Does nothing, but keeps a failure from spreading to further nodes.
    NextBatch,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pods {
    Gone,
    Ready,
}

impl Step {
    /// Whether every earlier step must have succeeded on every node. A write may reach any node,
    /// and a drain or a restart would only delay the rollback of a batch that has failed.
    pub fn relies_on_all(&self) -> bool {
        !matches!(
            self,
            Self::Mark { .. } | Self::Cordon { .. } | Self::Await { .. } | Self::Swap { .. }
        )
    }

    /// The verb and object that the step needs leave for. `None` where it can do without any.
    pub fn permission(&self) -> Option<(&'static str, ObjectRef)> {
        match self {
            Self::Write { target, verb, .. } => Some((verb, target.clone())),
            Self::Delete(target) => Some(("delete", target.clone())),
            Self::Mark { .. } | Self::Swap { .. } | Self::Cordon { .. } => {
                Some(("patch", NODE.named("")))
            }
            Self::Evict { .. } => Some(("create", EVICTION.named(""))),
            Self::Restart(pods) => Some(("delete", POD.at(&pods.first()?.namespace, ""))),
            Self::Await { .. } | Self::KeepPods | Self::NextBatch => None,
        }
    }

    /// Its line in `--diff`. `None` where it changes nothing that the operator would look for.
    pub fn describe(&self) -> Option<String> {
        Some(match self {
            Self::Write { target, what, .. } => match what {
                Some(what) => format!("+ {target}: {what}"),
                None => format!("+ {target}"),
            },
            Self::Delete(target) => format!("- {target}"),
            Self::Mark {
                node,
                rollout,
                progress,
            } => match rollout.label(*progress) {
                Some((key, value)) => format!("+ Node {node}: label {key}={value}"),
                None => format!("- Node {node}: label {}", rollout.key),
            },
            Self::Swap {
                daemon_set, nodes, ..
            } => format!("- {daemon_set}'s pod on {}", some_of(nodes)),
            Self::Cordon {
                node,
                cordoned: true,
            } => format!("+ Node {node}: cordoned"),
            Self::Cordon {
                node,
                cordoned: false,
            } => format!("- Node {node}: cordoned"),
            Self::Evict { nodes, .. } => format!("- the pods on {}, by eviction", some_of(nodes)),
            Self::Restart(pods) => {
                let names = pods.iter().map(|it| format!("{}/{}", it.namespace, it.pod));
                format!("- Pod {}, to restart it", some_of(names))
            }
            Self::Await { .. } | Self::KeepPods | Self::NextBatch => return None,
        })
    }
}

/// For the trace, which has every step.
impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Await {
                daemon_set,
                nodes,
                until,
            } => {
                write!(
                    out,
                    "wait until {daemon_set}'s pods are {until:?} on {}",
                    some_of(nodes)
                )
            }
            Self::KeepPods => out.write_str("spare kube-proxy's pods a restart"),
            Self::NextBatch => out.write_str("next batch"),
            _ => out.write_str(&self.describe().unwrap_or_default()),
        }
    }
}
