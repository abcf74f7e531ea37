//! Stand-ins for kube-proxy, kubelet and k3s: a sleeping process of that name, and a server that
//! gives kube-proxy's answers. `tests/cluster` has the tests against the real kube-proxy.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::{Child, Stdio};

use super::Node;
use super::network::Place;

/// What its server says.
#[derive(Clone, Copy)]
pub struct Answers {
    pub mode: &'static str,
    pub synced: bool,
    pub minor: u32,
    /// The paths that fail, with their status.
    pub failing: &'static [(&'static str, u16)],
}

impl Answers {
    pub fn in_mode(mode: &'static str) -> Self {
        Self {
            mode,
            synced: true,
            minor: 34,
            failing: &[],
        }
    }
}

pub struct StandIn {
    pub child: Child,
    server: Option<TcpListener>,
}

impl StandIn {
    pub fn named(node: &Node, name: &str) -> Self {
        Self::start(node, name, None, &[])
    }

    /// Only a process shows a pod's namespace.
    pub fn in_the_pod(node: &Node) -> Self {
        let mut command = node.command("sleep");
        let child = Place::Pod.make(|| command.arg("300").spawn());
        Self {
            child,
            server: None,
        }
    }

    pub fn with_flags(node: &Node, name: &str, flags: &[&str]) -> Self {
        Self::start(node, name, None, flags)
    }

    pub fn serving(node: &Node, name: &str, mode: &'static str) -> Self {
        Self::answering(node, name, Answers::in_mode(mode), &[])
    }

    /// The process holds the metrics port, and a thread of the test answers on it.
    pub fn answering(node: &Node, name: &str, answers: Answers, flags: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:10249").unwrap();
        let accepting = listener.try_clone().unwrap();
        std::thread::spawn(move || {
            accepting
                .incoming()
                .map_while(Result::ok)
                .for_each(|it| answer(&it, answers))
        });
        Self::start(node, name, Some(listener), flags)
    }

    fn start(node: &Node, name: &str, server: Option<TcpListener>, flags: &[&str]) -> Self {
        // sleep takes no flags. A shell does, and waits here on a pipe that nobody writes to.
        let (program, waiting): (_, &[&str]) = match flags {
            [] => ("sleep", &["300"]),
            _ => ("bash", &["/run/wait"]),
        };
        node.write("/run/wait", "read -t 300 <> /run/never");
        node.sh(&format!(
            "[ -p /run/never ] || mkfifo /run/never; mkdir -p /run/bin; ln -sf $(command -v {program}) /run/bin/{name}"
        ));
        let held = server.as_ref().map_or(Stdio::null(), |it| {
            OwnedFd::from(it.try_clone().unwrap()).into()
        });
        let mut command = node.command(format!("/run/bin/{name}"));
        let child = command
            .args(waiting)
            .args(flags)
            .env_clear()
            .env("PATH", "/run/bin")
            .stdin(held)
            .spawn()
            .unwrap();
        // The name changes a moment after `spawn` returns, and then the arguments and variables.
        let read = |file| std::fs::read_to_string(format!("/proc/{}/{file}", child.id())).unwrap();
        while read("comm").trim() != name || read("environ").is_empty() {
            std::thread::yield_now();
        }
        Self { child, server }
    }

    /// Puts a file over the process's /proc entry, for this node only.
    pub fn pretend_cgroup(&self, node: &Node, cgroup: &str) {
        node.write("/run/cgroup", format!("0::{cgroup}\n"));
        node.sh(&format!(
            "mount --bind /run/cgroup /proc/{}/cgroup",
            self.child.id()
        ));
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if let Some(server) = &self.server {
            use nix::sys::socket::{Shutdown, shutdown};
            let _ = shutdown(std::os::fd::AsRawFd::as_raw_fd(server), Shutdown::Both);
        }
    }
}

fn answer(mut stream: &TcpStream, answers: Answers) {
    let request: Vec<_> = BufReader::new(stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|it| !it.is_empty())
        .collect();
    let path = request.first().and_then(|line| line.split(' ').nth(1));
    let body = match path {
        Some("/proxyMode") => answers.mode.to_owned(),
        Some("/metrics") => format!(
            "kubeproxy_sync_proxy_rules_last_timestamp_seconds{} {}\n\
             kubernetes_build_info{{compiler=\"gc\",git_version=\"v1.{}.1\",major=\"1\"}} 1\n",
            if answers.minor < 33 {
                ""
            } else {
                "{ip_family=\"IPv4\"}"
            },
            u8::from(answers.synced),
            answers.minor
        ),
        _ => "ok".into(),
    };
    let failure = answers.failing.iter().find(|it| Some(it.0) == path);
    let status = failure.map_or(200, |it| it.1);
    let _ = write!(stream, "HTTP/1.0 {status} \r\n\r\n{body}");
}
