//! `rollout_cluster`, the roles' private module on a control-plane host.

use std::time::Duration;

use anyhow::{Context, Result};

use super::{audit, reconcile};
use crate::ansible::{Args, Kind, Module, Opt, Report};
use crate::cluster::api::Api;
use crate::cluster::modules::{CONTEXT, KUBECONFIG};

/// Short, since another host is tried next.
const PATIENCE: Duration = Duration::from_secs(20);

pub const ROLLOUT: Module = Module {
    name: "rollout_cluster",
    about: "One stage of the roles that need the API server. Only they call it.",
    options: &[
        KUBECONFIG,
        CONTEXT,
        Opt::new("call", Kind::Data, "", "The stage, and what the run knows."),
        Opt::new(
            "audit",
            Kind::Data,
            "",
            "In its place: the hosts of an audit.",
        ),
    ],
    returns: &["reply"],
};

pub fn rollout(args: &Args, report: &mut Report) -> Result<()> {
    let connect = |patience| Api::connect(args.path("kubeconfig"), args.text("context"), patience);
    if let Some(call) = args.data("audit")? {
        let reply = audit::audit(&connect(Duration::ZERO)?, call)?;
        report.set("reply", reply);
        return Ok(());
    }
    let (call, api) = (
        args.data("call")?.context("call is required")?,
        connect(PATIENCE)?,
    );
    let reply = reconcile(&api, call, args.check_mode, report)?;
    report.set("reply", reply);
    Ok(())
}
