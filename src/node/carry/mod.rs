//! Open connections on leaving IPVS, handed over to netfilter.
