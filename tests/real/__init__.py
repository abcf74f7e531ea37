"""A kubeadm cluster with real kubelet, containerd and pods, in namespaces: `make test-cluster`."""
