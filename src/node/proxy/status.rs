//! What a running kube-proxy says about itself, on its own ports.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;

use super::settings;
use crate::kernel::process::Process;
use crate::kernel::sockets::{self, Listener};
use crate::ownership::Mode;
use crate::proxy_config::port_of;

const METRICS_PORT: u16 = 10249;
const HEALTH_PORT: u16 = 10256;
const LAST_SYNC: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";
const TIMEOUT: Duration = Duration::from_secs(3);
const LARGEST_ANSWER: u64 = 4 << 20;

pub struct Status {
    pub mode: Option<Mode>,
    pub synced: bool,
    /// Up to 1.32, one IP family's first sync looks like that of both.
    pub tells_families_apart: bool,
    /// Of release 1.`minor`.
    pub minor: Option<u32>,
}

/// Asks only on sockets that the process holds: Calico and Cilium may answer on the health port.
pub fn ask(process: Option<&Process>) -> Result<Status> {
    let servers = servers(process)?;
    let mode_on = |server| Some((server, Mode::named(get(server, "/proxyMode")?.trim())?));
    let Some((metrics, mode)) = servers.iter().find_map(mode_on) else {
        return Ok(Status {
            mode: None,
            synced: false,
            tells_families_apart: false,
            minor: None,
        });
    };
    // The health check passes before the first sync too, so the metrics must confirm it.
    // `/healthz` also fails on a Node that is marked for deletion. Older releases and the metrics
    // port have no `/livez`.
    let is_healthy = |server| get(server, "/livez").or_else(|| get(server, "/healthz"));
    let metrics = get(metrics, "/metrics").unwrap_or_default();
    let synced = servers.iter().all(|server| is_healthy(server).is_some()) && has_synced(&metrics);
    Ok(Status {
        mode: Some(mode),
        synced,
        tells_families_apart: metrics.contains(&format!("{LAST_SYNC}{{ip_family=")),
        minor: minor_release(&metrics),
    })
}

/// Whether a larger program has its kube-proxy turned on.
pub fn listens_as_proxy(process: &Process) -> Result<bool> {
    Ok(!servers(Some(process))?.is_empty())
}

/// A server on the metrics port that names a proxy mode, whatever its process is called.
pub fn unclaimed_server() -> Result<Option<Listener>> {
    if !sockets::is_port_taken(METRICS_PORT)? {
        return Ok(None);
    }
    let names_a_mode = |server: &Listener| {
        get(server, "/proxyMode")
            .and_then(|it| Mode::named(it.trim()))
            .is_some()
    };
    Ok(servers(None)?.into_iter().find(names_a_mode))
}

fn servers(process: Option<&Process>) -> Result<Vec<Listener>> {
    let ports = process.map_or(vec![METRICS_PORT], ports);
    let mut found = sockets::listeners()?;
    found.retain(|server| {
        ports.contains(&server.address.port())
            && process.is_none_or(|process| process.holds(server))
    });
    Ok(found)
}

fn ports(process: &Process) -> Vec<u16> {
    let mut ports = vec![METRICS_PORT, HEALTH_PORT];
    let flags = ["metrics-bind-address", "healthz-bind-address"];
    ports.extend(flags.iter().filter_map(|it| port_of(&process.flag(it)?)));
    ports.extend(
        settings::config(process)
            .iter()
            .flat_map(|it| it.status_ports()),
    );
    ports
}

/// Newer releases have a sample for each IP family. All that have queued a sync must have done one.
fn has_synced(metrics: &str) -> bool {
    let times = |name: &str| {
        let samples = metrics.lines().filter(|line| line.starts_with(name));
        samples
            .filter(|line| line.rsplit(' ').next().is_some_and(|value| value != "0"))
            .count()
    };
    let queued = times("kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds");
    times(LAST_SYNC) >= queued.max(1)
}

fn minor_release(metrics: &str) -> Option<u32> {
    let build = metrics
        .lines()
        .find(|it| it.starts_with("kubernetes_build_info{"))?;
    let (_, version) = build.split_once("git_version=\"v1.")?;
    version.split('.').next()?.parse().ok()
}

/// The body of a 200 answer. HTTP/1.0 spares us chunked encoding.
fn get(server: &Listener, path: &str) -> Option<String> {
    let mut stream = TcpStream::connect_timeout(&server.address, TIMEOUT).ok()?;
    stream.set_read_timeout(Some(TIMEOUT)).ok()?;
    stream
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .ok()?;
    let mut answer = String::new();
    stream
        .take(LARGEST_ANSWER)
        .read_to_string(&mut answer)
        .ok()?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    (head.split(' ').nth(1) == Some("200")).then(|| body.to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_family_must_have_synced() {
        let queued = "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds";
        let done = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";
        let both_queued = format!(
            "{queued}{{ip_family=\"IPv4\"}} 1.7e+09\n{queued}{{ip_family=\"IPv6\"}} 1.7e+09\n"
        );
        let one_done = format!("{both_queued}{done}{{ip_family=\"IPv4\"}} 1.7e+09\n");
        assert!(!super::has_synced(&format!(
            "# HELP {done} x\n{queued} 0\n{done} 0\n"
        )));
        assert!(!super::has_synced(&one_done));
        assert!(super::has_synced(&format!(
            "{one_done}{done}{{ip_family=\"IPv6\"}} 1.7e+09\n"
        )));
    }
}
