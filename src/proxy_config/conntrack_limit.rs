//! The size that kube-proxy gives the conntrack table.

use super::ProxyConfig;

pub const SYSCTL: &str = "net.netfilter.nf_conntrack_max";
pub const DEFAULT_MIN: u64 = 131_072;
const DEFAULT_PER_CORE: u64 = 32_768;
/// The setting exists only once the module is loaded.
pub const REMEDY: &str = "`sysctl net.netfilter.nf_conntrack_max >/etc/sysctl.d/zz-conntrack.conf; \
                          echo nf_conntrack >/etc/modules-load.d/conntrack.conf`";

/// By default, that of a kube-proxy that leaves the table alone.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConntrackLimit {
    per_core: u64,
    min: u64,
}

impl ConntrackLimit {
    pub fn new(per_core: Option<u64>, min: Option<u64>) -> Self {
        Self {
            per_core: per_core.unwrap_or(DEFAULT_PER_CORE),
            min: min.unwrap_or(DEFAULT_MIN),
        }
    }

    pub fn in_config(config: &ProxyConfig) -> Self {
        let number = |pointer| config.setting(pointer).as_u64();
        Self::new(number("/conntrack/maxPerCore"), number("/conntrack/min"))
    }

    /// With `maxPerCore: 0`, kube-proxy ignores `min` too.
    pub fn is_set(self) -> bool {
        self.per_core > 0
    }

    pub fn is_raised(self) -> bool {
        self.is_set() && (self.per_core > DEFAULT_PER_CORE || self.min > DEFAULT_MIN)
    }

    pub fn on(self, cores: u64) -> u64 {
        self.min.max(self.per_core.saturating_mul(cores))
    }
}
