//! Other network namespaces on this node.
