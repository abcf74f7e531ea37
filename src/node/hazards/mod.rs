//! What else on a node a change of kube-proxy would break.
