//! The Services that a setting keeps a replacement from serving.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::cluster::objects::service::Transport;
use crate::cluster::objects::{Node, Service};
use crate::cluster::snapshot::Snapshot;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Omission {
    pub services: Affected,
    pub effect: Effect,
    /// To follow "since".
    pub cause: &'static str,
    pub remedy: &'static str,
}

/// What becomes of those Services without kube-proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    Dropped,
    /// They are served to clients that kube-proxy keeps out.
    Opened,
    /// It may do no harm.
    Doubtful,
}

impl Omission {
    pub fn ignored_source_ranges() -> Self {
        let remedy = "Limit their clients at the load balancer or by a firewall, and then take \
                      that field off";
        Affected::SourceRanges
            .since("it does not enforce loadBalancerSourceRanges", remedy)
            .with(Effect::Opened)
    }

    pub fn with(self, effect: Effect) -> Self {
        Self { effect, ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Affected {
    All,
    /// By `namespace/name`, or by first cluster address.
    Named(Vec<String>),
    Annotated(&'static str),
    AnnotatedTrue(&'static str),
    /// The first annotation differs from this label of the Node's, and the second is missing.
    ForOtherNodes([&'static str; 2], Option<String>),
    /// The annotation names one type of Service, and they have an address of another.
    NarrowedToOneType(&'static str),
    Sctp,
    SctpToAnotherPort,
    Ipv4,
    Ipv6,
    ClusterAddressIn(Vec<IpNet>),
    ExternalOrBalancerAddressIn(Vec<IpNet>),
    ExternalAddressOutside(Vec<IpNet>),
    BalancerAddressOutside(Vec<IpNet>),
    BalancerAddressAndAnnotation(&'static str),
    HealthCheckNodePort,
    NodePort,
    NodePortOutside(u16, u16),
    /// kube-proxy lets only some sources reach one of their balancers' addresses.
    SourceRanges,
    /// They have source ranges, and this annotation is `deny`.
    SourceRangesDeniedBy(&'static str),
    /// They ask for the endpoints near the client.
    Topology,
    /// They have an external IP that is no Node's address.
    ExternalAddressOffTheNodes,
}

impl Affected {
    pub fn since(self, cause: &'static str, remedy: &'static str) -> Omission {
        Omission {
            services: self,
            effect: Effect::Dropped,
            cause,
            remedy,
        }
    }

    pub fn include(&self, service: &Service, cluster: &Snapshot) -> bool {
        let mut sctp = service
            .spec
            .ports
            .iter()
            .filter(|it| it.protocol == Transport::Sctp);
        let within = |ranges: &[IpNet], ip: IpAddr| ranges.iter().any(|range| range.contains(&ip));
        match self {
            Self::All => true,
            Self::Named(names) => {
                let own = [&service.full_name(), &service.spec.cluster_ip];
                names.iter().any(|name| own.contains(&name))
            }
            Self::Annotated(key) => service.annotation(key).is_some(),
            Self::ForOtherNodes([key, overriding], label) => {
                let wanted = service.annotation(key);
                wanted.is_some()
                    && wanted != label.as_deref()
                    && service.annotation(overriding).is_none()
            }
            Self::NarrowedToOneType(key) => match service.annotation(key) {
                Some("NodePort" | "LoadBalancer") => true,
                Some("ClusterIP") => {
                    service.node_ports().next().is_some()
                        || service.balancer_addresses().next().is_some()
                }
                _ => false,
            },
            Self::AnnotatedTrue(key) => service.annotation(key) == Some("true"),
            Self::Sctp => sctp.next().is_some(),
            Self::SctpToAnotherPort => sctp.any(|port| {
                port.target_number()
                    .is_some_and(|target| target != port.port)
            }),
            Self::Ipv4 => service.cluster_addresses().any(|it| it.is_ipv4()),
            Self::Ipv6 => service.cluster_addresses().any(|it| it.is_ipv6()),
            Self::ClusterAddressIn(ranges) => {
                service.cluster_addresses().any(|it| within(ranges, it))
            }
            Self::ExternalOrBalancerAddressIn(ranges) => {
                service.outside_addresses().any(|it| within(ranges, it))
            }
            Self::ExternalAddressOutside(ranges) => {
                service.external_addresses().any(|it| !within(ranges, it))
            }
            Self::BalancerAddressOutside(ranges) => {
                service.balancer_addresses().any(|it| !within(ranges, it))
            }
            Self::BalancerAddressAndAnnotation(key) => {
                service.annotation(key).is_some() && service.balancer_addresses().next().is_some()
            }
            Self::HealthCheckNodePort => service.spec.health_check_node_port.is_some(),
            Self::NodePort => service.node_ports().next().is_some(),
            Self::NodePortOutside(first, last) => {
                service.node_ports().any(|it| it < *first || it > *last)
            }
            Self::SourceRanges => {
                let allowed = ranges(&service.spec.load_balancer_source_ranges);
                // kube-proxy filters a family only if it has ranges of its own.
                service.balancer_addresses().any(|address| {
                    let own = (allowed.iter())
                        .filter(|range| range.addr().is_ipv4() == address.is_ipv4());
                    own.map(IpNet::prefix_len).min() > Some(0)
                })
            }
            Self::SourceRangesDeniedBy(key) => {
                !service.spec.load_balancer_source_ranges.is_empty()
                    && (service.annotation(key)).is_some_and(|it| it.eq_ignore_ascii_case("deny"))
            }
            Self::Topology => service.prefers_near_endpoints(),
            Self::ExternalAddressOffTheNodes => service.external_addresses().any(|address| {
                let mut own = cluster
                    .nodes()
                    .flat_map(|node| node.addresses(&Node::OWN_ADDRESSES));
                own.all(|own| own != address)
            }),
        }
    }

    /// Whether this is the way to hand a Service's address to a DNS cache on the node.
    pub fn are_singled_out(&self) -> bool {
        matches!(
            self,
            Self::Named(_) | Self::AnnotatedTrue(_) | Self::ClusterAddressIn(_)
        )
    }
}

/// What is no range holds no address.
pub fn ranges<T: AsRef<str>>(texts: impl IntoIterator<Item = T>) -> Vec<IpNet> {
    let parsed = texts.into_iter();
    let parsed = parsed.map(|text| crate::ownership::Ranges::parse_one(text.as_ref().trim()));
    parsed.filter_map(Result::ok).collect()
}
