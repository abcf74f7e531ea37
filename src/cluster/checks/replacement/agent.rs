//! One product's DaemonSet, and what is read the same way for all of them.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use jiff::Timestamp;
use serde_json::Value;

use super::route::Routes;
use super::workloads::Workloads;
use super::{Product, Setup, StalePod};
use crate::cluster::checks::program::{Program, Unreadable};
use crate::cluster::objects::{CONFIG_MAP, DEPLOYMENT, Node, Object, ObjectRef, Pod, pod_spec};
use crate::cluster::snapshot::Snapshot;

pub struct Agent<'a> {
    pub cluster: &'a Snapshot,
    pub product: &'static Product,
    pub daemon_set: &'a Value,
    pub program: Program<'a>,
    /// The programs of the Deployments that it cannot start without.
    pub helpers: Vec<Program<'a>>,
    /// By node. A Ready one, where there are two.
    pods: BTreeMap<&'a str, &'a Pod>,
    routes: OnceCell<Routes<'a>>,
    workloads: OnceCell<Workloads<'a>>,
    setup_everywhere: OnceCell<Result<Rc<Setup>, Unreadable>>,
}

impl<'a> Agent<'a> {
    pub fn new(
        cluster: &'a Snapshot,
        product: &'static Product,
        daemon_set: &'a Value,
        program: Program<'a>,
    ) -> Self {
        let all = cluster.pods_in(daemon_set.namespace());
        let mut own = Vec::from_iter(all.filter(|it| it.belongs_to(daemon_set.name())));
        own.sort_by_key(|it| it.is_serving());
        let pods = own
            .into_iter()
            .filter_map(|it| Some((it.node()?, it)))
            .collect();
        let helpers = cluster
            .templates(DEPLOYMENT)
            .filter(|it| it.namespace == daemon_set.namespace())
            .flat_map(|it| Program::all_of(cluster, it))
            .filter(|it| Some(it.name()) == product.helper)
            .collect();
        Self {
            cluster,
            product,
            daemon_set,
            program,
            helpers,
            pods,
            routes: OnceCell::new(),
            workloads: OnceCell::new(),
            setup_everywhere: OnceCell::new(),
        }
    }

    pub fn is(&self, product: &Product) -> bool {
        self.product.plugin.name == product.plugin.name
    }

    pub fn setup(&self, node: &Node) -> Result<Rc<Setup>, Unreadable> {
        let read = || (self.product.setup)(self, node).map(Rc::new);
        match self.product.varies_by_node {
            true => read(),
            false => self.setup_everywhere.get_or_init(read).clone(),
        }
    }

    /// The ConfigMaps that its settings may be in.
    pub fn config_maps(&self) -> Vec<ObjectRef> {
        let programs = self.helpers.iter().chain([&self.program]);
        let names = programs.flat_map(|it| pod_spec::config_maps(it.pod.fields));
        let mounted = names.map(|name| CONFIG_MAP.at(self.daemon_set.namespace(), name));
        mounted.chain((self.product.config_maps)(self)).collect()
    }

    /// The ConfigMaps that its pods mount or take variables from.
    pub fn own_config_maps(&self) -> impl Iterator<Item = &'a Value> {
        let names = pod_spec::config_maps(self.program.pod.fields).into_iter();
        names.filter_map(|name| self.cluster.config_map(self.daemon_set.namespace(), name))
    }

    /// Another container of its pods.
    pub fn beside(&self, name: &str) -> Option<Program<'a>> {
        Program::all_of(self.cluster, self.program.pod).find(|it| it.name() == name)
    }

    pub fn routes(&self) -> &Routes<'a> {
        self.routes
            .get_or_init(|| Routes::new(self.cluster, self.own_config_maps()))
    }

    pub fn workloads(&self) -> &Workloads<'a> {
        self.workloads.get_or_init(|| Workloads::find(self.cluster))
    }

    /// An image without a version tag counts as the newest.
    pub fn is_before(&self, release: (u32, u32)) -> bool {
        let own = pod_spec::image_release(self.program.container.text("/image"));
        own.is_some_and(|it| it < release)
    }

    /// The third number of its version. `None` where the tag has none.
    pub fn patch_release(&self) -> Option<u32> {
        let tag = pod_spec::image_tag(self.program.container.text("/image"))?;
        tag.split(['.', '-', '+', '_']).nth(2)?.parse().ok()
    }

    pub fn is_on(&self, node: &Node) -> bool {
        self.setup(node).is_ok_and(|it| it.is_on)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &'a Node> {
        self.cluster.nodes_of(self.daemon_set)
    }

    /// What to delete so that the agent starts again on that node.
    pub fn to_restart(&self, node: &Node) -> Option<StalePod> {
        Some(StalePod {
            node: node.name().to_owned(),
            namespace: self.daemon_set.namespace().to_owned(),
            pod: self.ready_pod(node)?.name().to_owned(),
            daemon_set: self.daemon_set.name().to_owned(),
        })
    }

    pub fn ready_pod(&self, node: &Node) -> Option<&'a Pod> {
        self.any_pod(node).filter(|it| it.is_serving())
    }

    pub fn any_pod(&self, node: &Node) -> Option<&'a Pod> {
        self.pods.get(node.name()).copied()
    }

    /// Whether the pod was made from the DaemonSet's present template.
    pub fn is_current(&self, pod: &Pod) -> bool {
        let status = &self.daemon_set["status"];
        let all_are = status["observedGeneration"] == self.daemon_set["metadata"]["generation"]
            && status["updatedNumberScheduled"] == status["desiredNumberScheduled"];
        let generation = self.daemon_set.annotation(pod_spec::TEMPLATE_GENERATION);
        all_are
            || generation.is_some()
                && pod.metadata.labels.pod_template_generation.as_deref() == generation
    }

    /// When the pod read its configuration.
    pub fn started(&self, pod: &Pod) -> Option<Timestamp> {
        let plugin = self.product.plugin;
        pod.started(plugin.configurer.into_iter().chain([plugin.agent]))
    }
}
