# uxdp on every node, in front of the host's eth1. The ConfigMap has the object and its state:
#   kubectl create configmap uxdp --from-file=prog.o --from-file=state.json
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: uxdp}
spec:
  selector: {matchLabels: {app: uxdp}}
  updateStrategy: {rollingUpdate: {maxUnavailable: 1}}
  template:
    metadata: {labels: {app: uxdp}}
    spec:
      hostNetwork: true
      containers:
        - name: uxdp
          # What the Containerfile makes, wherever you have pushed it.
          image: uxdp
          args: [run, /etc/uxdp/prog.o, --maps, /etc/uxdp/state.json, --iface, eth1, --on-exit, kernel]
          securityContext: {privileged: true}
          readinessProbe: {exec: {command: [uxdp, stats, --check]}}
          # Whole CPUs, so that the static CPU manager gives them to this pod alone.
          resources: {limits: {cpu: 4, memory: 2Gi}}
          volumeMounts:
            - {name: program, mountPath: /etc/uxdp}
            - {name: pins, mountPath: /sys/fs/bpf}
      volumes:
        - {name: program, configMap: {name: uxdp}}
        - {name: pins, hostPath: {path: /sys/fs/bpf}}
