# docs/fleet.md has the steps.

# One pod fits on a node, since it has the node's ports.
replicas: 3

image:
  repository: localhost/relayd
  # The chart's appVersion, if empty.
  tag: ""
  pullSecrets: []

# A reusable auth key with the tag tag:relay, or an OAuth client secret.
authKey: ""
# Tailscale's, if empty.
controlURL: ""
# The PEM certificate of the control server's private authority.
controlCA: ""

# A Secret of your own, in place of the chart's. It holds auth-key, mesh-key, admin-token and, with a database,
# database-password. Use one where manifests are rendered without the cluster, which would make new keys each time.
existingSecret: ""

# Without these, each pod makes a self-signed certificate for its node's address.
tls:
  # A kubernetes.io/tls Secret. A renewal is taken up with no restart.
  secretName: ""
  # The name in its certificate. It needs no DNS record.
  hostname: ""

# Each node's public address, by the node's name, where that is IPv6 or is not the node's first address, as behind a cloud's NAT.
# Pods then run only on these nodes.
publicAddresses: {}

ports:
  derp: 443
  stun: 3478
  peerRelay: 7777
  # Plain HTTP, guarded by the admin token. Keep it closed to the internet.
  admin: 9340

# PostgreSQL, for usage, quotas and kicks that hold on all pods.
database:
  url: ""
  password: ""
  # The PEM certificate of its private authority.
  ca: ""

# Forwards UDP in the kernel. It gives the pods CAP_BPF and CAP_NET_ADMIN for their start.
kernelForwarding: false

# Over how long a pod that stops moves its clients to the others.
drainSeconds: 10

# Further lines of relayd.toml.
config: ""

# A PodMonitor is made where the Prometheus operator is installed.
podMonitor:
  enabled: true
  labels: {}

storage:
  size: 1Gi
  className: ""

resources:
  requests: {cpu: 500m, memory: 128Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
