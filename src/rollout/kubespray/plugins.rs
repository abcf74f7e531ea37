//! What Kubespray's next run makes of a replacement for kube-proxy.

use super::Inventory;
use crate::network_plugins::{self, InKubespray, REPLACEMENTS};

pub struct NextRun {
    pub is_on: bool,
    /// The variable that decides.
    pub variable: &'static str,
}

impl Inventory {
    /// That of `kube_network_plugin`, if it has a replacement.
    pub(super) fn main_plugin(&self) -> Option<&'static InKubespray> {
        let name = self.word("kube_network_plugin").unwrap_or("calico".into());
        let mut known = REPLACEMENTS.into_iter().flat_map(|it| &it.in_kubespray);
        known.find(|it| it.name == name)
    }

    /// `None` for a product that Kubespray does not install here.
    pub(super) fn next_run(&self, product: &str) -> Option<NextRun> {
        let plugin = network_plugins::named(product)?.in_kubespray.as_ref()?;
        let is_main = self.main_plugin().is_some_and(|it| it.name == plugin.name);
        let is_added = plugin.added_by.and_then(|it| self.flag(it)) == Some(true);
        let mut overriding = plugin.overridden_by.iter().copied();
        let variable = overriding.find(|it| self.word(it).is_some());
        let variable = variable.unwrap_or(plugin.switch);
        (is_main || is_added).then(|| NextRun {
            is_on: self.flag(variable) == Some(true),
            variable,
        })
    }
}
