# One meshed region, with a pod on each of three nodes. docs/install.md has the steps.
apiVersion: v1
kind: ConfigMap
metadata:
  name: relayd
data:
  relayd.toml: |
    hostname = "relay.example.com"
    # Who may use it. control-url or allow-keys-file can say that instead.
    verify-url = "https://headscale.example.com/verify"
    cert = "/run/relayd/tls/tls.crt"
    key = "/run/relayd/tls/tls.key"
    mesh-key-file = "/run/relayd/mesh/key"
    # The name in the certificate, and then the name that lists the pods.
    mesh-with = ["relay.example.com/relayd-mesh"]
    log-format = "json"
---
apiVersion: v1
kind: Service
metadata:
  name: relayd-mesh
spec:
  clusterIP: None
  # A pod needs its links before it takes clients, and until the last has left.
  publishNotReadyAddresses: true
  selector: {app: relayd}
  ports:
    - {name: derp, port: 443}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: relayd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: relayd}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: relayd
spec:
  replicas: 3
  minReadySeconds: 10
  serviceName: relayd-mesh
  podManagementPolicy: Parallel
  # Each pod keeps its keys, usage and flows.
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
  selector:
    matchLabels: {app: relayd}
  template:
    metadata:
      labels: {app: relayd}
    spec:
      # STUN must see clients' own addresses, and an endpoint lives in one pod.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise every start would open the stored keys to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: relayd
          image: relayd:0.1.0
          env:
            - {name: RELAYD_CONFIG, value: /etc/relayd/relayd.toml}
          ports:
            - {name: derp, containerPort: 443}
            - {name: stun, containerPort: 3478, protocol: UDP}
            - {name: peer-relay, containerPort: 7777, protocol: UDP}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9340, path: /healthz}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9340, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Time for a load balancer to stop sending clients. SIGTERM then drains the queues.
            preStop:
              sleep: {seconds: 15}
          resources:
            requests: {cpu: 500m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            # With escalation forbidden, some runtimes ignore the binary's capability for port 443.
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}
          volumeMounts:
            - {name: config, mountPath: /etc/relayd, readOnly: true}
            - {name: tls, mountPath: /run/relayd/tls, readOnly: true}
            - {name: mesh, mountPath: /run/relayd/mesh, readOnly: true}
            - {name: state, mountPath: /var/lib/relayd}
      volumes:
        - {name: config, configMap: {name: relayd}}
        - {name: tls, secret: {secretName: relayd-tls, defaultMode: 0440}}
        - {name: mesh, secret: {secretName: relayd-mesh, defaultMode: 0440}}
