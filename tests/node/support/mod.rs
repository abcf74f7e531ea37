//! A private node for each test, and ways to fill, purge and inspect it.

pub mod network;
pub mod scenario;
pub mod snapshot;
pub mod stand_in;
pub mod traced;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

pub const NETFILTER: &str = "netfilter_purge";
pub const IPVS: &str = "ipvs_purge";
pub const INFO: &str = "kube_proxy_info";
pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// Only `on_new_node` makes one, so whoever holds it is outside the machine's own namespace.
pub struct Node {
    namespace: PathBuf,
    /// What `ipt` and `ip6t` run in scripts.
    pub backend: &'static str,
}

const PRIVATE_FILES: &str = "
    mount --make-rprivate /
    mount -t tmpfs private /run; mount -t tmpfs private /var/lib; mkdir /run/upper /run/work
    mount -t overlay private -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work /etc
    rm -rf /etc/cni /etc/iptables /etc/sysconfig /etc/nftables* /etc/ipvsadm.rules /etc/ipset.conf
    rm -rf /etc/containerd /etc/crio /etc/systemd/scripts
    ip -batch - <<< 'link set lo up
        link add eth0 type bridge
        address add 192.0.2.11/24 dev eth0
        address add 10.0.2.15/24 dev eth0'
    if [ -e /proc/net/if_inet6 ]; then ip address add 2001:db8::11/64 dev eth0; fi
";

/// Namespaces belong to a thread, and pass to the programs and threads that it starts.
pub fn on_new_node<T: Send>(backend: &'static str, test: impl FnOnce(&Node) -> T + Send) -> T {
    let outcome = std::thread::scope(|scope| {
        let on_node = || {
            let outside = namespace();
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
                .expect("the tests need root");
            let node = Node {
                namespace: namespace(),
                backend,
            };
            assert_ne!(node.namespace, outside);
            node.sh(PRIVATE_FILES);
            test(&node)
        };
        scope.spawn(on_node).join()
    });
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn namespace() -> PathBuf {
    std::fs::read_link("/proc/thread-self/ns/net").unwrap()
}

pub fn binary(module: &str) -> PathBuf {
    let built_for_tests = || Path::new(env!("CARGO_BIN_EXE_ipvs_purge")).with_file_name("");
    std::env::var_os("UNPROXY_BIN")
        .map_or_else(built_for_tests, PathBuf::from)
        .join(module)
}

impl Node {
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        assert_eq!(
            namespace(),
            self.namespace,
            "this thread is not on the test's node"
        );
        Command::new(program.as_ref())
    }

    pub fn sh(&self, script: &str) -> String {
        let backend = self.backend;
        let prelude = format!(
            r#"ipt() {{ iptables-{backend} -w "$@"; }}; ip6t() {{ ip6tables-{backend} -w "$@"; }}
            load() {{ "{FIXTURES}/nodes/load" "$1"; }}; nodes="{FIXTURES}/nodes"; backend={backend}"#
        );
        let mut bash = self.command("bash");
        let done = bash
            .args(["-eo", "pipefail", "-c", &format!("{prelude}\n{script}")])
            .output()
            .unwrap();
        assert!(
            done.status.success(),
            "{script}\nfailed: {}",
            String::from_utf8_lossy(&done.stderr)
        );
        String::from_utf8_lossy(&done.stdout).into_owned()
    }

    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        assert_eq!(
            namespace(),
            self.namespace,
            "this thread is not on the test's node"
        );
        std::fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    pub fn args_file(&self, args: &Value) -> String {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let path = format!("/run/args-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        self.write(&path, args.to_string());
        path
    }

    /// As Ansible runs it, and with no program to call.
    pub fn module(&self, module: &str, args: &Value) -> Command {
        let mut command = self.command(binary(module));
        command
            .arg(self.args_file(args))
            .env_clear()
            .env("PATH", "/nonexistent");
        command
    }

    pub fn run(&self, module: &str, args: Value) -> Value {
        let done = assert_cmd::Command::from_std(self.module(module, &args))
            .assert()
            .success();
        result_of(done.get_output())
    }

    pub fn fails(&self, module: &str, args: Value, words: &[&str]) -> Value {
        let done = assert_cmd::Command::from_std(self.module(module, &args))
            .assert()
            .code(1);
        let result = result_of(done.get_output());
        assert_says(&result["msg"], words);
        result
    }

    /// One cluster IP and five endpoints for each Service, in the shape that kube-proxy writes.
    pub fn load_services(&self, count: usize) {
        let (mut chains, mut rules) = (String::new(), String::new());
        for service in 0..count {
            let (name, address) = (
                hash(service),
                format!("10.96.{}.{}", service >> 8, service & 255),
            );
            writeln!(chains, ":KUBE-SVC-{name} - [0:0]").unwrap();
            writeln!(
                rules,
                "-A KUBE-SERVICES -d {address} -p udp --dport 53 -j KUBE-SVC-{name}"
            )
            .unwrap();
            for endpoint in (0..5).map(|slot| hash(service * 5 + slot)) {
                writeln!(chains, ":KUBE-SEP-{endpoint} - [0:0]").unwrap();
                writeln!(rules, "-A KUBE-SVC-{name} -j KUBE-SEP-{endpoint}").unwrap();
                writeln!(
                    rules,
                    "-A KUBE-SEP-{endpoint} -s 10.128.0.1 -j KUBE-MARK-MASQ"
                )
                .unwrap();
            }
        }
        let fixed = ":KUBE-SERVICES - [0:0]\n:KUBE-MARK-MASQ - [0:0]\n-A OUTPUT -j KUBE-SERVICES";
        self.write(
            "/run/services",
            format!("*nat\n{fixed}\n{chains}{rules}COMMIT\n"),
        );
        self.sh("iptables-$backend-restore < /run/services");
    }
}

/// Sixteen base32 letters.
pub fn hash(number: usize) -> String {
    let letter = |place: u32| (b'A' + ((number as u64) >> (4 * place) & 15) as u8) as char;
    (0..16).map(letter).collect()
}

pub fn result_of(output: &Output) -> Value {
    let result: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(
        result["failed"] == true,
        !output.status.success(),
        "{result}"
    );
    result
}

pub fn with(args: &Value, more: Value) -> Value {
    let mut merged = args.clone();
    merged
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    merged
}

pub fn in_check_mode(args: &Value) -> Value {
    with(args, json!({"_ansible_check_mode": true}))
}

#[track_caller]
pub fn assert_says(value: &Value, words: &[&str]) {
    let text = value.as_str().map_or(value.to_string(), str::to_owned);
    for word in words {
        assert!(text.contains(word), "{word:?} is missing from {text}");
    }
}

pub const KUBELET: &str = "
    for t in ipt ip6t; do
        $t -t mangle -N KUBE-IPTABLES-HINT
        for table in mangle nat filter; do $t -t $table -N KUBE-KUBELET-CANARY; done
    done
    if ipt -N KUBE-FIREWALL 2>/dev/null; then
        ipt -A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -j DROP
        ipt -I INPUT -j KUBE-FIREWALL
    fi
    echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet
";

/// An SSH rule under a DROP policy, and chains like Docker's, with counters that must survive.
pub const FIREWALL: &str = "
    iptables-$backend-restore --noflush --counters <<< '*filter
:INPUT DROP [7:420]
:DOCKER-USER - [0:0]
[41:2050] -I INPUT -p tcp --dport 22 -j ACCEPT
[3:180] -A INPUT -s 203.0.113.0/24
[9:540] -I FORWARD -j DOCKER-USER
[9:540] -A DOCKER-USER -j RETURN
COMMIT
*nat
:DOCKER - [0:0]
:ZONE-LAST - [0:0]
[2:120] -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
[1:60] -A DOCKER -g ZONE-LAST
[5:300] -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
COMMIT'
    if [ -e /proc/net/if_inet6 ]; then ip6t -I INPUT -p tcp --dport 22 -c 6 480 -j ACCEPT; fi
";

/// IPVS mode's sets and rules without its services, which any kernel can hold.
pub const IPVS_MODE_RULES: &str = "
    ipset restore < $nodes/1.23-ipvs-legacy/ipsets
    iptables-$backend-restore --noflush < $nodes/1.23-ipvs-legacy/iptables.legacy.v4
    ip6tables-$backend-restore --noflush < $nodes/1.23-ipvs-legacy/iptables.legacy.v6
";

/// The script that loads kube-proxy 1.34's iptables mode into the node's backend.
pub const IPTABLES_MODE: &str = "load 1.34-iptables-$backend";
pub const BACKENDS: [&str; 2] = ["nft", "legacy"];
