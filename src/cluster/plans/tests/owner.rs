//! The check `owner`, and whether kube-proxy runs on the config that a switch edits.

use super::*;
use crate::cluster::checks::replacement::tests::objects::workload;
use crate::cluster::objects::{DAEMON_SET, NAMESPACE, POD};
use Mode::{Iptables, Nftables};

const CLEANS: &str = "`ansible-playbook unproxy.kube.remove` cleans the nodes";

fn proxy() -> Value {
    json!({"name": "proxy", "image": "example/kube-proxy:v1.34.3"})
}

fn marked(target: ObjectRef, metadata: &Value) -> Snapshot {
    stock().patched(target, json!({"metadata": metadata}))
}

/// A cluster that kubeadm has never touched.
fn bare(every_node: Value) -> Snapshot {
    let nodes = NODES.map(|name| node(name, every_node.clone()));
    let cluster = Snapshot::new("v1.34.3".into());
    nodes
        .into_iter()
        .fold(cluster, |it, node| it.with(NODE, node))
}

fn kubelet(version: &str) -> Value {
    json!({"status": {"nodeInfo": {"kubeletVersion": version}}})
}

#[test]
fn another_owner_of_any_object_that_the_change_edits_is_named() {
    for (metadata, phrase) in [
        (
            json!({"labels": {"eks.amazonaws.com/component": "kube-proxy"}}),
            "add-on in EKS",
        ),
        (
            json!({"labels": {"k0s.k0sproject.io/stack": "kubeproxy"}}),
            "spec.network.kubeProxy",
        ),
        (
            json!({"labels": {"app.kubernetes.io/managed-by": "pulumi"}}),
            "managed by pulumi",
        ),
        (
            json!({"labels": {"addonmanager.kubernetes.io/mode": "Reconcile"}}),
            "addon-manager",
        ),
        (
            json!({"annotations": {"meta.helm.sh/release-name": "proxy"}}),
            "Helm release",
        ),
        (
            json!({"annotations": {"argocd.argoproj.io/tracking-id": "x"}}),
            "Argo CD application",
        ),
        (
            json!({"managedFields": [{"manager": "kustomize-controller"}]}),
            "Suspend its Flux",
        ),
        (
            json!({"ownerReferences": [{"kind": "Addon"}]}),
            "managed by Addon",
        ),
    ] {
        for target in kubeadm::addon().chain([kubeadm::settings()]) {
            let cluster = marked(target.clone(), &metadata);
            said(&removal(&cluster))
                .refuses(phrase)
                .refuses(&target.to_string());
            let of_switch = said(&switch(&cluster, Nftables));
            match [kubeadm::daemon_set(), kubeadm::config_map()].contains(&target) {
                true => of_switch.refuses(phrase),
                false => of_switch.passes(),
            };
        }
    }
}

#[test]
fn marks_that_anyone_might_leave_name_no_owner() {
    let labels = json!({"tier": "node", "origin": "gardener", "app.kubernetes.io/instance": "system",
        "app.kubernetes.io/managed-by": "kubeadm"});
    let metadata = json!({"labels": labels, "managedFields": [{"manager": "kubectl-edit"}]});
    said(&removal(&marked(kubeadm::daemon_set(), &metadata)))
        .passes()
        .warns("Argo CD 2");
    said(&switch(&marked(kubeadm::config_map(), &metadata), Nftables)).passes();
}

#[test]
fn talos_is_known_by_its_nodes_and_gardener_under_other_names() {
    let cluster = stock().without(kubeadm::settings());
    said(&removal(&cluster))
        .refuses("no ConfigMap kube-system/kubeadm-config")
        .omits("Talos");
    let talos = node(
        "node1",
        json!({"status": {"nodeInfo": {"osImage": "Talos (v1.11.2)"}}}),
    );
    said(&removal(&cluster.with(NODE, talos))).refuses("cluster.proxy.disabled");

    let daemon_set = merged(
        workload(DAEMON_SET, "kube-proxy-pool-v1.34.3", proxy(), json!({})),
        json!({"metadata": {"annotations": {"resources.gardener.cloud/origin": "shoot/proxy"}}}),
    );
    let cluster = bare(json!({})).with(DAEMON_SET, daemon_set);
    said(&removal(&cluster)).refuses("enabled: false in the Shoot");
    said(&switch(&cluster, Nftables))
        .refuses("mode in the Shoot")
        .omits("restore");
}

#[test]
fn static_pods_get_their_distributions_remedy_and_once_they_are_gone_a_removal_passes() {
    let mirror = json!({
        "metadata": {"annotations": {"kubernetes.io/config.mirror": "0123"}},
        "spec": {"nodeName": "node2", "containers": [proxy()]},
    });
    let kops = json!({"metadata": {"labels": {"kops.k8s.io/instancegroup": "nodes"}}});
    for (nodes, off, mode, purged_by) in [
        (
            json!({}),
            "as a static pod: kube-proxy-node2",
            "edit its manifest",
            "keep_mode=nftables",
        ),
        (
            kubelet("v1.34.3+rke2r1"),
            "disable-kube-proxy",
            "proxy-mode",
            "switch_mode with unproxy_apply_tasks",
        ),
        (
            kops,
            "spec.kubeProxy.enabled",
            "under kOps",
            "keep_mode=nftables",
        ),
    ] {
        said(&removal(&bare(nodes.clone()))).passes();
        let cluster = bare(nodes).with(
            POD,
            object(POD, NAMESPACE, "kube-proxy-node2", mirror.clone()),
        );
        said(&removal(&cluster)).refuses(off).refuses(CLEANS);
        let of_switch = said(&switch(&cluster, Nftables));
        of_switch
            .refuses(mode)
            .refuses(purged_by)
            .omits("[rollout]");
    }
}

#[test]
fn k3s_is_not_told_to_turn_off_what_is_off() {
    let k3s = |arguments: &str| {
        let annotations = json!({"metadata": {"annotations": {"k3s.io/node-args": arguments}}});
        merged(kubelet("v1.34.3+k3s1"), annotations)
    };
    for (server, is_on) in [
        ("", true),
        (r#"["server"]"#, true),
        (r#"["server","--disable-kube-proxy","false"]"#, true),
        (r#"["server","--disable-kube-proxy","true"]"#, false),
        (r#"["server","--disable-kube-proxy"]"#, false),
    ] {
        let cluster = bare(k3s(r#"["agent"]"#)).with(NODE, node("node1", k3s(server)));
        let said = said(&removal(&cluster));
        match is_on {
            true => said.refuses("disable-kube-proxy: true").refuses(CLEANS),
            false => said.passes(),
        };
    }
}

#[test]
fn a_switch_on_eks_names_the_owner_and_what_eks_has_left_is_kept() {
    let eks = json!({"labels": {"eks.amazonaws.com/component": "kube-proxy"}});
    let own = config_map("kube-proxy", json!({"kubeconfig": "kind: Config"}));
    let cluster = marked(kubeadm::daemon_set(), &eks)
        .without(kubeadm::settings())
        .with(
            kubeadm::config_map().kind,
            merged(own, json!({"metadata": eks})),
        );
    let plan = switch(&cluster, Nftables);
    said(&plan).refuses("EKS");
    assert_eq!(plan.findings.refusals.len(), 1);
    let skipping =
        crate::cluster::plans::switch::plan(&cluster, &request(None, &["owner"]), Nftables);
    said(&skipping.unwrap()).refuses("cannot read config.conf");

    let plan = removal(&cluster.without(kubeadm::daemon_set()));
    said(&plan).passes();
    assert_eq!(plan.kept[0].object, kubeadm::config_map().to_string());
}

#[test]
fn a_kube_proxy_for_windows_is_known_however_it_is_kept_there() {
    let rule = |operator, os| json!({"matchExpressions": [{"key": "kubernetes.io/os", "operator": operator, "values": os}]});
    let terms = |terms| {
        json!({"affinity": {"nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
    };
    let labels = json!({"metadata": {"labels": {"kubernetes.io/os": "windows", "pool": "win"}}});
    for (pod, has_such_a_node, is_for_windows) in [
        (
            json!({"nodeSelector": {"beta.kubernetes.io/os": "windows"}}),
            false,
            true,
        ),
        (json!({"os": {"name": "windows"}}), false, true),
        (terms(json!([rule("In", json!(["windows"]))])), false, true),
        (terms(json!([rule("NotIn", json!(["linux"]))])), false, true),
        (json!({"nodeSelector": {"pool": "win"}}), true, true),
        (
            terms(json!([rule("In", json!(["windows", "linux"]))])),
            true,
            false,
        ),
        (
            terms(json!([
                rule("In", json!(["windows"])),
                rule("In", json!(["linux"]))
            ])),
            true,
            false,
        ),
        (json!({}), true, false),
    ] {
        let mut cluster = stock().with(
            DAEMON_SET,
            workload(DAEMON_SET, "kube-proxy-windows", proxy(), pod.clone()),
        );
        if has_such_a_node {
            cluster = cluster.with(NODE, node("windows4", labels.clone()));
        }
        for plan in [removal(&cluster), switch(&cluster, Nftables)] {
            assert_eq!(plan.findings.refusals.is_empty(), is_for_windows, "{pod}");
        }
    }
}

#[test]
fn a_switch_is_refused_where_kube_proxy_does_not_read_the_config_map() {
    let running = |flag: &str, mount: Value, volume: Value| {
        let mounts = json!([{"name": "kube-proxy", "mountPath": "/var/lib/kube-proxy"}, merged(json!({"name": "more"}), mount)]);
        let volumes = json!([{"name": "kube-proxy", "configMap": {"name": "kube-proxy"}}, merged(json!({"name": "more"}), volume)]);
        stock()
            .with_container(json!({"command": ["kube-proxy", flag], "volumeMounts": mounts}))
            .with_pod_spec(json!({"volumes": volumes}))
    };
    let (etc, file) = (
        json!({"mountPath": "/etc/proxy/"}),
        "--config=/etc/proxy/config.conf",
    );
    let own = json!({"configMap": {"name": "kube-proxy"}});
    let renamed = json!({"configMap": {"name": "kube-proxy", "items": [{"key": "config.conf", "path": "a"}]}});
    let host = json!({"hostPath": {"path": "/etc/proxy"}});
    let over = json!({"mountPath": "/var/lib/kube-proxy/config.conf"});
    for (cluster, reads_it) in [
        (running(file, etc.clone(), own.clone()), true),
        (
            running("--config=/etc/proxy/a", etc.clone(), renamed.clone()),
            true,
        ),
        (
            running(
                "--config=/a",
                json!({"mountPath": "/a", "subPath": "config.conf"}),
                own.clone(),
            ),
            true,
        ),
        (
            running("--proxy-mode=ipvs", etc.clone(), own.clone()),
            false,
        ),
        (
            running("--config=/etc/proxy/other.conf", etc.clone(), own),
            false,
        ),
        (running(file, etc.clone(), renamed), false),
        (
            running(file, etc.clone(), json!({"configMap": {"name": "other"}})),
            false,
        ),
        (
            running("--config=/var/lib/kube-proxy/config.conf", over, host),
            false,
        ),
        (running(file, etc.clone(), json!({"emptyDir": {}})), false),
    ] {
        for mode in [Iptables, Nftables] {
            let said = said(&switch(&cluster, mode));
            match reads_it {
                true => said.passes(),
                false => said.refuses("does not use config.conf"),
            };
        }
    }
    let copier = json!({"volumeMounts": [{"name": "kube-proxy"}, {"name": "more"}]});
    let copied = running(file, etc.clone(), json!({"emptyDir": {}}))
        .with_pod_spec(json!({"initContainers": [copier]}));
    said(&switch(&copied, Nftables))
        .passes()
        .warns("an init container writes");
    let on_flags = running("--ipvs-exclude-cidrs=192.0.2.0/24", etc, json!({}));
    for cluster in [on_flags.clone(), removed(on_flags)] {
        let shared = crate::cluster::checks::config_source::ranges_on_flags(&cluster);
        assert_eq!(shared, ["192.0.2.0/24"]);
    }
}
