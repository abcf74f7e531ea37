//! Trying a node without kube-proxy's rules. `guest::detach` has IPVS mode.

use std::fs::File;
use std::io::ErrorKind;
use std::net::{TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use serde_json::{Value, json};
use unproxy::ansible::Report;
use unproxy::node::detach::{Attempt, recover, recover_by_comments, try_without};
use unproxy::node::purge::{self, Options};
use unproxy::ownership::summary::PurgeSummary;

use crate::connections::keeping;
use crate::support::network::Place::{Host, Outside, Pod, Servers};
use crate::support::network::*;
use crate::support::snapshot::assert_same;
use crate::support::*;

pub const NFTABLES_MODE: &str = "load 1.34-nftables-nft";
pub const MODES: [(&str, &str); 3] = [
    ("nft", IPTABLES_MODE),
    ("legacy", IPTABLES_MODE),
    ("nft", NFTABLES_MODE),
];
pub const WEB: &str = "10.233.0.20:80";
pub const PATHS: [(Place, &str); 5] = [
    (Pod, WEB),
    (Pod, "[fd85:ee78:d8a6:8607::1014]:80"),
    (Host, WEB),
    (Host, "[fd85:ee78:d8a6:8607::1014]:80"),
    (Outside, "192.0.2.11:30080"),
];

pub fn options(args: Value) -> Options {
    Options::read(keeping(args).as_object().unwrap().clone()).unwrap()
}

pub fn attempt(args: Value, works: impl FnMut() -> Result<bool>) -> Result<Attempt> {
    try_without(&options(args), &mut Report::default(), works)
}

#[track_caller]
pub fn purged(attempt: Result<Attempt>) -> PurgeSummary {
    match attempt {
        Ok(Attempt::Purged(outcome)) if outcome.error.is_none() => outcome,
        other => panic!("{other:?}"),
    }
}

/// Whether the rules were intact.
#[track_caller]
pub fn attached(attempt: Result<Attempt>) -> bool {
    match attempt {
        Ok(Attempt::Attached { is_intact, .. }) => is_intact,
        other => panic!("{other:?}"),
    }
}

pub fn assert_no_path_answers() {
    for (from, to) in PATHS {
        let connect =
            || TcpStream::connect_timeout(&to.parse().unwrap(), Duration::from_millis(200));
        let error = from.make(|| Ok(connect().err())).map(|it| it.kind());
        let is_unserved = matches!(
            error,
            Some(ErrorKind::TimedOut | ErrorKind::ConnectionRefused)
        );
        assert!(is_unserved, "{from:?} to {to}: {error:?}");
    }
}

/// With nft's handles, and without what traffic changes.
pub fn rules(node: &Node) -> Vec<String> {
    let mut lines = node.snapshot();
    lines.retain(|line| {
        !["flow", "nfacct"].iter().any(|kind| line.starts_with(kind)) && !line.contains("fe80:")
    });
    let without_counters = |line: &String| {
        let mut parts: Vec<_> = line.split_inclusive([' ', ',', '{', '}']).collect();
        parts.retain(|it| {
            let is_legacys = it.starts_with('[') && it[1..].starts_with(char::is_numeric);
            !is_legacys && !it.starts_with("\"bytes\":") && !it.starts_with("\"packets\":")
        });
        parts.concat()
    };
    lines.iter().map(without_counters).collect()
}

/// Runs the attempt in a process of its own, which gets the signals while the rules are detached.
pub fn signalled(signals: &[Signal]) -> WaitStatus {
    // SAFETY: the child takes no lock but the allocator's, which glibc hands over in a fork.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => waitpid(child, None).unwrap(),
        ForkResult::Child => {
            let send = || signals.iter().try_for_each(|it| kill(Pid::this(), *it));
            let _ = attempt(json!({}), || Ok(send().is_err()));
            std::process::abort()
        }
    }
}

pub fn killed_while_detached() {
    let status = signalled(&[Signal::SIGKILL]);
    assert!(matches!(
        status,
        WaitStatus::Signaled(_, Signal::SIGKILL, _)
    ));
}

/// For a node whose kube-proxy's rules are loaded, and that has no other nat rule.
pub fn check_a_failed_attempt(node: &Node, network: &Network) {
    let (before, open) = (rules(node), network.open(&PATHS));
    let syslog = Servers.make(|| UdpSocket::bind("[::]:514"));
    syslog.set_read_timeout(Some(PATIENCE)).unwrap();
    let client = hold_udp(Pod, "10.233.0.23:514");
    let outcome = attempt(json!({}), || {
        assert_no_path_answers();
        assert_eq!(broken(&open), [""; 0]);
        client.send(b"lost")?;
        Ok(false)
    });
    assert!(attached(outcome));
    assert_same(&rules(node), &before);
    client.send(b"again").unwrap();
    assert_eq!(syslog.recv(&mut [0; 9]).unwrap(), "again".len());
    assert_eq!(broken(&open), [""; 0]);
    assert_eq!(broken(&network.open(&PATHS)), [""; 0]);
    assert_eq!(node.sh("ls -A /run/unproxy"), "");
}

#[test]
fn a_node_that_fails_without_the_rules_serves_again_and_keeps_its_connections() {
    for (backend, mode) in MODES {
        on_new_node(backend, |node| {
            let network = Network::around(node);
            node.sh(mode);
            check_a_failed_attempt(node, &network);
        });
    }
}

#[test]
fn a_node_that_works_is_purged_as_without_the_attempt() {
    for (backend, mode) in MODES {
        let purge = |how: fn(&mut Report) -> PurgeSummary| {
            on_new_node(backend, |node| {
                // A chain that another owner uses stays, and must not stay detached.
                node.sh(&format!(
                    "{mode}\n{FIREWALL} ipt -P FORWARD DROP; ipt -A DOCKER-USER -j KUBE-SERVICES || true"
                ));
                let mut report = Report::default();
                let outcome = json!(how(&mut report));
                (
                    outcome,
                    report.warnings,
                    report.diff,
                    node.sh("iptables-$backend-save | grep -v ^#; nft list tables"),
                )
            })
        };
        let plain = purge(|report| purge::both(&options(json!({})), report));
        assert_eq!(plain.0["changed"], true);
        let tried = purge(|report| purged(try_without(&options(json!({})), report, || Ok(true))));
        assert_eq!(tried, plain);
    }
}

#[test]
fn another_run_does_not_attach_the_rules_in_a_live_attempt() {
    on_new_node("nft", |node| {
        node.sh(IPTABLES_MODE);
        let mut other = None;
        let outcome = attempt(json!({}), || {
            let recover = || recover(Duration::from_secs(5), &mut Report::default());
            other = Some(std::thread::spawn(recover));
            std::thread::sleep(Duration::from_millis(500));
            Ok(false)
        });
        assert!(attached(outcome));
        assert!(!other.unwrap().join().unwrap().unwrap());
    });
}

#[test]
fn an_error_or_a_lost_session_attaches_again_with_the_counters() {
    for (backend, mode) in MODES {
        on_new_node(backend, |node| {
            node.sh(&format!("{mode}\n{FIREWALL}"));
            let before = node.snapshot();
            let error = attempt(json!({}), || bail!("no pod")).unwrap_err();
            assert_eq!(error.to_string(), "no pod");
            assert_same(&node.snapshot(), &before);

            let status = signalled(&[
                Signal::SIGHUP,
                Signal::SIGPIPE,
                Signal::SIGINT,
                Signal::SIGTERM,
            ]);
            assert!(matches!(status, WaitStatus::Signaled(_, it, _) if it != Signal::SIGABRT));
            assert_same(&node.snapshot(), &before);
        });
    }
}

#[test]
fn a_held_lock_is_named_and_raises_no_alarm() {
    on_new_node("legacy", |node| {
        node.sh(IPTABLES_MODE);
        let before = node.snapshot();
        let lock = File::create("/run/xtables.lock").unwrap();
        lock.lock().unwrap();
        let error = attempt(json!({"wait_timeout": 0}), || panic!("nothing is detached"));
        let error = format!("{:#}", error.unwrap_err());
        assert!(
            error.contains("xtables") && !error.contains("attach"),
            "{error}"
        );
        drop(lock);
        assert_same(&node.snapshot(), &before);
    });
}

#[test]
fn a_verdict_counts_only_if_the_rules_stayed_detached() {
    // The attempt holds the node's own lock.
    const OWN_LOCK: &str = "export XTABLES_LOCKFILE=/run/own.lock";
    const RELOAD: &str = "iptables-$backend-restore < /run/saved";
    for (backend, mode, reload) in [
        ("nft", IPTABLES_MODE, RELOAD),
        ("legacy", IPTABLES_MODE, RELOAD),
        ("nft", NFTABLES_MODE, "nft -f /run/saved.nft"),
        ("nft", NFTABLES_MODE, "load 1.23-iptables-legacy"),
    ] {
        on_new_node(backend, |node| {
            node.sh(&format!(
                "{mode}; iptables-$backend-save > /run/saved; {{ echo flush ruleset; nft list ruleset; }} > /run/saved.nft"
            ));
            let mut reloads = [reload].into_iter();
            let answers_only_by_a_reload = || {
                let reload = reloads
                    .next()
                    .map(|it| node.sh(&format!("{OWN_LOCK}; {it}")));
                Ok(reload.is_some())
            };
            assert!(attached(attempt(json!({}), answers_only_by_a_reload)));
            let before = node.run(INFO, json!({}))["found"].clone();
            let always = || Ok(node.sh(&format!("{OWN_LOCK}; {reload}")).is_empty());
            let error = attempt(json!({}), always).unwrap_err().to_string();
            assert!(error.contains("keeps loading"), "{error}");
            assert_eq!(node.run(INFO, json!({}))["found"], before);
            assert!(!rules(node).concat().contains("unproxy: detached"));
        });
    }
}

#[test]
fn the_rules_own_comment_is_enough_to_attach_them() {
    for (backend, mode) in MODES {
        on_new_node(backend, |node| {
            node.sh(mode);
            let (before, report) = (rules(node), &mut Report::default());
            killed_while_detached();
            node.sh("truncate -s 5 /run/unproxy/detached-*");
            assert!(recover(PATIENCE, report).unwrap());
            assert_same(&rules(node), &before);
            assert_eq!(node.sh("ls -A /run/unproxy"), "");

            killed_while_detached();
            node.sh("rm /run/unproxy/detached-*");
            assert!(recover_by_comments(PATIENCE, report).unwrap());
            assert_same(&rules(node), &before);
            assert!(!recover_by_comments(PATIENCE, report).unwrap());
        });
    }
}

#[test]
fn a_switch_detaches_only_the_old_mode() {
    for (backend, kept) in [
        ("nft", "nftables"),
        ("legacy", "nftables"),
        ("nft", "iptables"),
    ] {
        on_new_node(backend, |node| {
            let network = Network::around(node);
            node.sh(&format!("{IPTABLES_MODE}; {NFTABLES_MODE}"));
            let outcome = attempt(json!({"keep_mode": kept}), || {
                let detached = |listing| node.sh(listing).contains("unproxy: detached");
                assert_eq!(detached("iptables-$backend-save"), kept == "nftables");
                assert_eq!(detached("nft list table ip kube-proxy"), kept == "iptables");
                Ok(broken(&network.open(&PATHS)).is_empty())
            });
            assert!(purged(outcome).changed);
            assert!(
                !purged(attempt(json!({"keep_mode": kept}), || panic!(
                    "nothing to try"
                )))
                .changed
            );
        });
    }
}

#[test]
fn chains_that_another_program_deletes_meanwhile_are_not_made_again() {
    // As from a container that does not share the node's lock.
    const FELIX: &str = "export XTABLES_LOCKFILE=/run/own.lock
        ipt -t nat -F PREROUTING; ipt -t nat -F OUTPUT; ipt -t nat -F KUBE-SERVICES; ipt -t nat -X KUBE-SERVICES";
    for backend in BACKENDS {
        on_new_node(backend, |node| {
            node.sh(&format!("{IPTABLES_MODE}; {FELIX}"));
            let expected = node.sh("iptables-$backend-save | grep -v ^# | sort");
            node.sh(IPTABLES_MODE);
            assert!(!attached(attempt(json!({}), || Ok(!node
                .sh(FELIX)
                .is_empty()))));
            assert_eq!(
                node.sh("iptables-$backend-save | grep -v ^# | sort"),
                expected
            );
        });
    }
}

#[test]
fn after_a_kill_the_next_run_attaches_or_purges() {
    for (backend, mode) in MODES {
        on_new_node(backend, |node| {
            let network = Network::around(node);
            node.sh(mode);
            let (before, open) = (rules(node), network.open(&PATHS));
            let preview = || node.run(NETFILTER, in_check_mode(&json!({})));
            let attached_preview = preview();
            killed_while_detached();
            assert_no_path_answers();
            assert_eq!(preview(), attached_preview);
            let recover = || recover(PATIENCE, &mut Report::default()).unwrap();
            assert_eq!((recover(), recover()), (true, false));
            assert_same(&rules(node), &before);
            assert_eq!(broken(&open), [""; 0]);
            assert_eq!(node.sh("conntrack -L -p tcp --state SYN_SENT"), "");

            killed_while_detached();
            let kept = if mode == NFTABLES_MODE {
                "nftables"
            } else {
                "iptables"
            };
            let result = node.run(IPVS, json!({"keep_mode": kept}));
            assert_says(&result["warnings"], &["attached again"]);
            assert_same(&rules(node), &before);

            killed_while_detached();
            assert_eq!(
                node.run(NETFILTER, json!({}))["removed"],
                attached_preview["removed"]
            );
            assert!(!recover());
        });
    }
}

#[test]
fn a_record_in_format_1_attaches_what_a_restarted_kube_proxy_has_not() {
    on_new_node("legacy", |node| {
        node.sh(&format!(
            "{IPTABLES_MODE}; load 1.34-iptables-nft; {NFTABLES_MODE}"
        ));
        let before = rules(node);
        let namespace = unproxy::kernel::namespace_id().unwrap();
        let path = format!("/run/unproxy/detached-{namespace}.json");
        node.sh(&format!(
            r#"install -D {FIXTURES}/detached-1.json {path}
            ipt -t nat -I KUBE-SERVICES -m comment --comment 'unproxy: detached' -j RETURN
            nft 'insert rule ip6 kube-proxy nat-output return comment "unproxy: detached"
                add table ip unproxy-detached'"#
        ));
        assert!(recover(PATIENCE, &mut Report::default()).unwrap());
        assert_same(&rules(node), &before);

        node.write(&path, r#"{"format": 2}"#);
        node.fails(NETFILTER, json!({}), &[&path, "a later release's"]);
        assert_same(&rules(node), &before);
    });
}
