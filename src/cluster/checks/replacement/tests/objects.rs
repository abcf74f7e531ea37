//! Each product as it passes the check, to be changed by the cases.

use serde_json::{Value, json};

use crate::cluster::checks::replacement::{calico, cilium};
use crate::cluster::objects::{ApiKind, CONFIG_MAP, DAEMON_SET, DEPLOYMENT, NAMESPACE, SERVICE};

pub const HOST: &str = "192.168.77.1";
pub const SERVER: &str = "https://192.168.77.1:6443";

/// Lists are replaced, not joined.
pub fn merged(mut base: Value, more: Value) -> Value {
    let (true, Value::Object(entries)) = (base.is_object(), &more) else {
        return more;
    };
    for (key, value) in entries {
        base[key] = merged(base[key].take(), value.clone());
    }
    base
}

pub fn object(kind: ApiKind, namespace: &str, name: &str, fields: Value) -> Value {
    let metadata = match namespace {
        "" => json!({"name": name}),
        _ => json!({"name": name, "namespace": namespace}),
    };
    let head = json!({"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata});
    merged(head, fields)
}

pub fn config_map(name: &str, data: Value) -> Value {
    object(CONFIG_MAP, NAMESPACE, name, json!({"data": data}))
}

pub fn workload(kind: ApiKind, name: &str, container: Value, pod: Value) -> Value {
    let pod = merged(json!({"containers": [container]}), pod);
    object(
        kind,
        NAMESPACE,
        name,
        json!({"spec": {"template": {"spec": pod}}}),
    )
}

pub fn mounting(config_map: &str) -> Value {
    json!({"volumes": [{"name": "config", "configMap": {"name": config_map}}]})
}

pub fn variables(pairs: &[(&str, &str)]) -> Value {
    pairs
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect()
}

pub fn api_at(host: &str) -> Value {
    json!({"env": variables(&[("KUBERNETES_SERVICE_HOST", host)])})
}

pub fn service(name: &str, spec: Value) -> Value {
    let usual = json!({"clusterIP": "10.96.0.50", "ports": [{"port": 80, "protocol": "TCP"}]});
    object(
        SERVICE,
        "default",
        name,
        json!({"spec": merged(usual, spec)}),
    )
}

pub fn balanced(ingress: Value, spec: Value) -> Value {
    let status = json!({"status": {"loadBalancer": {"ingress": [ingress]}}});
    merged(service("special", spec), status)
}

pub fn annotated(object: Value, key: &str, value: &str) -> Value {
    merged(object, json!({"metadata": {"annotations": {key: value}}}))
}

/// Each field adds to the ConfigMap's data, or to a container.
pub struct Cilium {
    pub settings: Value,
    pub agent: Value,
    pub builder: Value,
    pub operator: Value,
}

impl Cilium {
    pub fn with(settings: Value) -> Self {
        Self {
            settings,
            agent: json!({}),
            builder: json!({}),
            operator: json!({}),
        }
    }

    pub fn off() -> Self {
        Self::with(json!({"kube-proxy-replacement": "false"}))
    }

    pub fn built_with(self, flags: &[&str]) -> Self {
        Self {
            builder: merged(self.builder, json!({"args": flags})),
            ..self
        }
    }

    pub fn without_variables(self) -> Self {
        let none = || json!({"env": []});
        Self {
            agent: none(),
            builder: none(),
            operator: none(),
            ..self
        }
    }

    pub fn objects(self) -> Vec<Value> {
        let container = |name, more| merged(merged(json!({"name": name}), api_at(HOST)), more);
        let settings = merged(json!({"kube-proxy-replacement": "true"}), self.settings);
        let first = json!({"initContainers": [container("config", self.builder), {"name": "mount-cgroup"}]});
        let operator = container("cilium-operator", self.operator);
        vec![
            config_map("cilium-config", settings),
            workload(
                DAEMON_SET,
                "cilium",
                container("cilium-agent", self.agent),
                first,
            ),
            workload(
                DEPLOYMENT,
                "cilium-operator",
                operator,
                mounting("cilium-config"),
            ),
        ]
    }
}

pub fn cilium(settings: Value) -> Vec<Value> {
    Cilium::with(settings).objects()
}

pub fn cilium_node_config(name: &str, replacement: &str, selector: Value) -> Value {
    let spec =
        json!({"defaults": {"kube-proxy-replacement": replacement}, "nodeSelector": selector});
    object(
        cilium::NODE_CONFIGS[0],
        NAMESPACE,
        name,
        json!({"spec": spec}),
    )
}

/// Without a FelixConfiguration. `node` and `installer` add to those containers.
pub fn calico_with(node: Value, installer: Value) -> Vec<Value> {
    let endpoint = "kubernetes-services-endpoint";
    let from = json!([{"configMapRef": {"name": endpoint, "optional": true}}]);
    let container = |name, more| merged(json!({"name": name, "envFrom": from}), more);
    let first = [
        container("install-cni", installer),
        json!({"name": "ebpf-bootstrap"}),
    ];
    let pod = json!({"initContainers": first});
    vec![
        config_map(endpoint, json!({"KUBERNETES_SERVICE_HOST": HOST})),
        workload(
            DAEMON_SET,
            "calico-node",
            container("calico-node", node),
            pod,
        ),
    ]
}

/// `spec` adds to the FelixConfiguration `default`, which turns eBPF on.
pub fn calico(spec: Value) -> Vec<Value> {
    let mut objects = calico_with(json!({}), json!({}));
    objects.push(felix("default", merged(json!({"bpfEnabled": true}), spec)));
    objects
}

pub fn felix(name: &str, spec: Value) -> Value {
    let spec = merged(json!({"bpfKubeProxyIptablesCleanupEnabled": false}), spec);
    object(calico::FELIX, "", name, json!({"spec": spec}))
}

pub fn installation(network: Value) -> Value {
    object(
        calico::INSTALLATION,
        "",
        "default",
        json!({"spec": {"calicoNetwork": network}}),
    )
}

pub fn kube_router(tag: &str, flags: &[&str]) -> Vec<Value> {
    let master = format!("--master={SERVER}");
    let args = [&[master.as_str()], flags].concat();
    let container =
        json!({"name": "kube-router", "image": format!("stand-in:{tag}"), "args": args});
    vec![workload(DAEMON_SET, "kube-router", container, json!({}))]
}

pub fn antrea(settings: Value) -> Vec<Value> {
    let usual = json!({"kubeAPIServerOverride": SERVER, "antreaProxy": {"proxyAll": true}});
    antrea_with_file(&merged(usual, settings).to_string())
}

pub fn antrea_with_file(text: &str) -> Vec<Value> {
    let container = json!({"name": "antrea-agent"});
    vec![
        config_map("antrea-config", json!({"antrea-agent.conf": text})),
        workload(
            DAEMON_SET,
            "antrea-agent",
            container,
            mounting("antrea-config"),
        ),
    ]
}

/// kube-proxy's DaemonSet with a selector that picks no node.
pub fn parked_proxy() -> Value {
    let pod = json!({"nodeSelector": {"parked": "true"}});
    workload(DAEMON_SET, "kube-proxy", json!({"name": "kube-proxy"}), pod)
}
