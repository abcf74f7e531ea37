//! One host's role variables. The checks and the run read them through this one parser.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::batches::Size;
use super::check::Check;
use super::kubespray::Inventory;
use super::operation::Operation;
use super::probe::sample::Choice;
use crate::ansible::{Args, Kind, Module, Opt};
use crate::ownership::Mode;
use crate::proxy_config::Overrides;

const PREFIX: &str = "unproxy_";
const WORDS: Kind = Kind::List(|_| Ok(()));
const SECONDS: Kind = Kind::Int(0, 86_400);
/// A batch waits for it on the nodes, while the run holds the Lease.
const LONGEST_LISTENING: Duration = Duration::from_secs(120);
/// In `unproxy_probe`, the address of the Service of that name.
const API_SERVICE: &str = "kubernetes";

const fn variable(name: &'static str, kind: Kind, default: &'static str) -> Opt {
    Opt::new(name, kind, default, "")
}

/// `roles/*/meta/argument_specs.yml` describe them. The purges' own go to the purges as they are.
const VARIABLES: Module = Module {
    name: "",
    about: "",
    options: &[
        variable("unproxy_node_name", Kind::Text, "").required(),
        variable(
            "unproxy_skip_checks",
            Kind::ChoiceList(Check::SKIPPABLE),
            "[]",
        ),
        variable(
            "unproxy_mode",
            Kind::Choice(&["iptables", "ipvs", "nftables"]),
            "",
        ),
        variable("unproxy_proxy_config", Kind::Data, ""),
        variable("unproxy_image", Kind::Text, ""),
        variable("unproxy_backup", Kind::Bool, "true"),
        variable(
            "unproxy_serial",
            Kind::List(|it| Size::parse(it).map(drop)),
            "[]",
        ),
        variable(
            "unproxy_probe",
            Kind::List(|it| address(it).map(drop)),
            "[]",
        ),
        variable("unproxy_probe_node_port", Kind::Int(0, 65_535), "0"),
        variable("unproxy_probe_from", Kind::Text, ""),
        variable("unproxy_probe_attempts", Kind::Int(1, 100), "5"),
        variable("unproxy_probe_services", WORDS, "2"),
        variable("unproxy_probe_skip_services", WORDS, "[]"),
        variable("unproxy_rehearse", Kind::Bool, "true"),
        variable("unproxy_listen", SECONDS, "10"),
        variable("unproxy_rollout_timeout", SECONDS, "300"),
        variable("unproxy_wait_timeout", SECONDS, "30"),
        variable("unproxy_kubespray", Kind::Bool, ""),
        variable("unproxy_restart_agents", Kind::Bool, "false"),
        variable("unproxy_pause", Kind::Text, "0"),
        variable("unproxy_drain", Kind::Bool, "false"),
        variable("unproxy_drain_timeout", SECONDS, "360"),
        variable("unproxy_move_felix", Kind::Bool, "true"),
        variable("unproxy_take_over", Kind::Bool, "false"),
    ],
    returns: &[],
};

/// The variables as the controller found them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Given {
    pub variables: Map<String, Value>,
    /// The options of the purges, without the prefix.
    pub purge: Map<String, Value>,
    pub kubespray: Map<String, Value>,
    /// The task files, by their full paths.
    pub task_files: BTreeMap<TaskFiles, Vec<String>>,
    pub has_terminal: bool,
    /// What is wrong with the settings that name files or hosts of the controller's.
    pub problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pause {
    Seconds(u64),
    Confirm,
}

/// The variables that name task files of the operator's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskFiles {
    BeforeBatch,
    AfterBatch,
    AlwaysAfterBatch,
    /// These two stop and start a kube-proxy that its node runs.
    ApplyTasks,
    RevertTasks,
}

impl TaskFiles {
    pub const ALL: [Self; 5] = [
        Self::BeforeBatch,
        Self::AfterBatch,
        Self::AlwaysAfterBatch,
        Self::ApplyTasks,
        Self::RevertTasks,
    ];

    pub fn variable(self) -> &'static str {
        match self {
            Self::BeforeBatch => "unproxy_before_batch",
            Self::AfterBatch => "unproxy_after_batch",
            Self::AlwaysAfterBatch => "unproxy_always_after_batch",
            Self::ApplyTasks => "unproxy_apply_tasks",
            Self::RevertTasks => "unproxy_revert_tasks",
        }
    }
}

/// One item of `unproxy_probe`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbeAddress {
    ApiService,
    Given(SocketAddr),
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub node: String,
    pub skipped: Vec<String>,
    pub mode: Option<Mode>,
    pub overrides: Overrides,
    pub image: Option<String>,
    pub backup: bool,
    pub serial: Option<Vec<Size>>,
    pub addresses: Vec<ProbeAddress>,
    pub node_port: Option<u16>,
    pub probe_from: Option<String>,
    pub attempts: u64,
    pub services: Choice,
    pub rehearse: bool,
    /// For how long at least a node counts its real connections. With zero it does not.
    pub listen: Duration,
    pub rollout_timeout: Duration,
    pub wait_timeout: Duration,
    pub kubespray: Option<bool>,
    pub inventory: Inventory,
    pub restart_agents: bool,
    pub pause: Option<Pause>,
    /// How long it may take.
    pub drain: Option<Duration>,
    pub take_over: bool,
    pub moves_felix: bool,
    task_files: BTreeMap<TaskFiles, Vec<String>>,
}

impl Settings {
    /// Fails with all that is wrong.
    pub fn read(given: &Given, operation: Operation) -> Result<Self, Vec<String>> {
        let mut problems = given.problems.clone();
        let (args, bad) = Args::read(&VARIABLES, given.variables.clone());
        problems.extend(bad);
        let list = |name: &str| args.list(&format!("{PREFIX}{name}")).unwrap_or_default();
        let text = |name: &str| args.text(&format!("{PREFIX}{name}"));
        let services = Choice::parse(&list("probe_services"), &list("probe_skip_services"));
        let services = services.map(|choice| match operation {
            Operation::Verify => choice.with_cluster_ips(),
            _ => choice,
        });
        let services = services.map_err(|it| problems.push(it));
        let mut note = |name: &str, error: anyhow::Error| {
            problems.push(format!("{PREFIX}{name}: {error}"));
        };
        let pause = pause(text("pause").unwrap_or_default(), given.has_terminal);
        let pause = pause.map_err(|it| note("pause", it));
        let mode = text("mode").and_then(Mode::named);
        let overrides = args.data("unproxy_proxy_config");
        let overrides = overrides.and_then(|it| Overrides::new(it.unwrap_or_default()));
        let overrides = overrides.map_err(|it| note("proxy_config", it));
        let asks_for_nothing = mode.is_none() && overrides.as_ref().is_ok_and(Overrides::is_empty);
        if operation == Operation::Switch && asks_for_nothing {
            note("mode", anyhow!("set it to iptables, ipvs or nftables"));
        }
        let listen = args.seconds("unproxy_listen");
        if listen > LONGEST_LISTENING && matches!(operation, Operation::Remove | Operation::Switch)
        {
            let most = LONGEST_LISTENING.as_secs();
            note(
                "listen",
                anyhow!("only rehearse can listen for more than {most} seconds"),
            );
        }
        let has = |which| {
            given
                .task_files
                .get(&which)
                .is_some_and(|it| !it.is_empty())
        };
        match (
            has(TaskFiles::ApplyTasks),
            has(TaskFiles::RevertTasks),
            operation,
        ) {
            (true, false, _) => note(
                "apply_tasks",
                anyhow!("a rollback needs unproxy_revert_tasks too"),
            ),
            (false, true, Operation::Remove | Operation::Switch) => {
                note(
                    "revert_tasks",
                    anyhow!("the change needs unproxy_apply_tasks too"),
                );
            }
            _ => {}
        }
        if text("image").is_some_and(|it| it.contains(char::is_whitespace)) {
            note("image", anyhow!("it holds a space"));
        }
        let (true, Ok(services), Ok(pause)) = (problems.is_empty(), services, pause) else {
            return Err(problems);
        };
        let sizes = Vec::from_iter(list("serial").into_iter().flat_map(Size::parse));
        Ok(Self {
            node: text("node_name").unwrap_or_default().to_lowercase(),
            skipped: list("skip_checks").into_iter().map(Into::into).collect(),
            mode,
            overrides: overrides.unwrap_or_default(),
            image: text("image").map(Into::into),
            backup: args.flag("unproxy_backup"),
            serial: Some(sizes).filter(|it| !it.is_empty()),
            addresses: list("probe").into_iter().flat_map(address).collect(),
            node_port: Some(args.number("unproxy_probe_node_port") as u16).filter(|it| *it != 0),
            probe_from: text("probe_from").map(Into::into),
            attempts: args.number("unproxy_probe_attempts"),
            services,
            rehearse: args.flag("unproxy_rehearse"),
            listen,
            rollout_timeout: args.seconds("unproxy_rollout_timeout"),
            wait_timeout: args.seconds("unproxy_wait_timeout"),
            kubespray: args.flag_if_set("unproxy_kubespray"),
            inventory: Inventory(given.kubespray.clone()),
            restart_agents: operation == Operation::Remove && args.flag("unproxy_restart_agents"),
            pause,
            drain: args
                .flag("unproxy_drain")
                .then(|| args.seconds("unproxy_drain_timeout")),
            take_over: args.flag("unproxy_take_over"),
            moves_felix: args.flag("unproxy_move_felix"),
            task_files: given.task_files.clone(),
        })
    }

    pub fn checks(&self, check: Check) -> bool {
        !check.is_among(&self.skipped)
    }

    pub fn files(&self, which: TaskFiles) -> &[String] {
        self.task_files.get(&which).map_or(&[], Vec::as_slice)
    }

    pub fn has(&self, which: TaskFiles) -> bool {
        !self.files(which).is_empty()
    }

    /// Whether the operator's tasks or a pause follow the node's first verdict.
    pub fn is_watched(&self) -> bool {
        self.pause.is_some() || self.has(TaskFiles::AfterBatch)
    }

    /// Whether something is done to the node between the checks and its change.
    pub fn prepares(&self) -> bool {
        self.has(TaskFiles::BeforeBatch) || self.drain.is_some() || self.restart_agents
    }
}

fn address(word: &str) -> Result<ProbeAddress, String> {
    match word {
        API_SERVICE => Ok(ProbeAddress::ApiService),
        _ => super::probe::parse_address(word).map(ProbeAddress::Given),
    }
}

fn pause(word: &str, has_terminal: bool) -> Result<Option<Pause>> {
    if word.eq_ignore_ascii_case("confirm") {
        ensure!(
            has_terminal,
            "confirm needs a terminal, and this run has none"
        );
        return Ok(Some(Pause::Confirm));
    }
    match word.strip_suffix(".0").unwrap_or(word).parse() {
        Ok(0) => Ok(None),
        Ok(seconds @ ..=86_400) => Ok(Some(Pause::Seconds(seconds))),
        _ => Err(anyhow!(
            "{word:?} is not confirm, or a number of seconds up to 86400"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn read(name: &str, value: Value) -> Result<Settings, Vec<String>> {
        let mut given = Given::default();
        given
            .variables
            .insert("unproxy_node_name".into(), " Node1 ".into());
        given.variables.insert(format!("{PREFIX}{name}"), value);
        Settings::read(&given, Operation::Remove)
    }

    #[test]
    fn each_bad_value_is_named_with_its_variable() {
        for (name, value) in [
            ("serial", json!(-1)),
            ("serial", json!("1,x")),
            ("skip_checks", json!("replacment")),
            ("skip_checks", json!("permissions")),
            ("probe", json!("web:80")),
            ("probe_node_port", json!(70_000)),
            ("probe_attempts", json!(0)),
            ("probe_services", json!("-2")),
            ("rollout_timeout", json!("soon")),
            ("pause", json!("confirm")),
            ("pause", json!("-1")),
            ("listen", json!(121)),
            ("drain", json!("maybe")),
            ("image", json!("a b")),
            ("node_name", json!("")),
        ] {
            let problems = read(name, value.clone()).unwrap_err();
            assert_eq!(problems.len(), 1, "{name} {value}");
            assert!(
                problems[0].starts_with(&format!("{PREFIX}{name}")),
                "{problems:?}"
            );
        }
    }

    #[test]
    fn the_argument_specs_have_each_variable_with_its_default() {
        let roles = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("roles");
        let mut documented = Map::new();
        for role in roles.read_dir().unwrap() {
            let file = role.unwrap().path().join("meta/argument_specs.yml");
            let specs = crate::yaml::parse(&std::fs::read_to_string(file).unwrap()).unwrap();
            for entry in specs["argument_specs"].as_object().unwrap().values() {
                documented.extend(entry["options"].as_object().cloned().unwrap_or_default());
            }
        }
        for option in VARIABLES.options {
            let spec = documented.get(option.name).expect(option.name);
            let default = spec["default"].to_string();
            let agrees = ["", "[]", &default].contains(&option.default);
            assert!(agrees, "{}", option.name);
        }
    }

    #[test]
    fn values_read_as_people_give_them() {
        let serial = read("serial", json!("[1, '25%']")).unwrap();
        assert_eq!(serial.serial.unwrap(), crate::rollout::batches::DEFAULT);
        assert_eq!(serial.node, "node1");
        assert_eq!(read("probe", json!("")).unwrap().addresses, []);
        assert_eq!(
            read("probe", json!("kubernetes, [fd00::1]:80"))
                .unwrap()
                .addresses
                .len(),
            2
        );
        assert_eq!(
            read("pause", json!(30.0)).unwrap().pause,
            Some(Pause::Seconds(30))
        );
        assert_eq!(read("kubespray", json!("")).unwrap().kubespray, None);
    }
}
