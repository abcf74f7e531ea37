---
# A patch for kubeadm's DaemonSet kube-system/kube-proxy. Put your image's name in both places.
#
#   kubectl -n kube-system patch daemonset kube-proxy --patch-file init-container.yml
spec:
  template:
    spec:
      initContainers:
        - name: ipvs-purge
          image: registry.example/unproxy:0.4.0
          command:
            - /ipvs_purge
            - keep_mode=configured
            - config_file=/var/lib/kube-proxy/config.conf
            - keep_connections=true
          securityContext:
            privileged: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: kube-proxy, mountPath: /var/lib/kube-proxy, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: cni-config, mountPath: /etc/cni/net.d, readOnly: true}
            - {name: unproxy, mountPath: /run/unproxy}
        - name: netfilter-purge
          image: registry.example/unproxy:0.4.0
          command:
            - /netfilter_purge
            - keep_mode=configured
            - config_file=/var/lib/kube-proxy/config.conf
            - keep_connections=true
          securityContext:
            privileged: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: kube-proxy, mountPath: /var/lib/kube-proxy, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: cni-config, mountPath: /etc/cni/net.d, readOnly: true}
            - {name: unproxy, mountPath: /run/unproxy}
      volumes:
        # KUBE-MARK-MASQ stays where a CNI plugin's config names it.
        - name: cni-config
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        # Where the first purge tells the second which flows are stale.
        - name: unproxy
          emptyDir: {}
