apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  # Time for the others to link to a new pod, before the next one stops.
  minReadySeconds: 10
  serviceName: {{ .Release.Name }}
  podManagementPolicy: Parallel
  # Each pod keeps its keys, its certificate and its ledger.
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.storage.size }}}
  selector:
    matchLabels: {{- include "relayd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "relayd.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum }}
        checksum/secrets: {{ print .Values.authKey .Values.database.password | sha256sum }}
    spec:
      # STUN must see clients' own addresses, and an endpoint lives in one pod.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 25 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.publicAddresses }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range $node, $_ := . }}
              - matchFields: [{key: metadata.name, operator: In, values: [{{ quote $node }}]}]
              {{- end }}
      {{- end }}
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
          image: {{ printf "%s:%s" .Values.image.repository (toString (.Values.image.tag | default .Chart.AppVersion)) | quote }}
          env:
            - {name: RELAYD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- if .Values.publicAddresses }}
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: RELAYD_CONFIG, value: /etc/relayd/$(NODE).toml}
            {{- else }}
            - {name: ADDRESS, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: RELAYD_CONFIG, value: /etc/relayd/relayd.toml}
            - {name: {{ ternary "RELAYD_HOSTNAME" "RELAYD_PUBLIC_IP" (empty .Values.tls.hostname) }}, value: $(ADDRESS)}
            - {name: RELAYD_ADVERTISE, value: "$(ADDRESS):{{ .Values.ports.peerRelay }}"}
            {{- end }}
            {{- if .Values.tls.secretName }}
            # The pods trust each other by the Secret's own certificates, so its authority may be a private one.
            - {name: SSL_CERT_DIR, value: "/etc/ssl/certs:/run/relayd/tls"}
            {{- end }}
          ports:
            - {name: derp, containerPort: {{ .Values.ports.derp }}}
            - {name: stun, containerPort: {{ .Values.ports.stun }}, protocol: UDP}
            - {name: peer-relay, containerPort: {{ .Values.ports.peerRelay }}, protocol: UDP}
            - {name: admin, containerPort: {{ .Values.ports.admin }}}
          readinessProbe:
            httpGet: {port: admin, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: admin, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [relayd, drain, --over, "{{ .Values.drainSeconds }}s"]}
          resources: {{ toJson .Values.resources }}
          securityContext:
            # Escalation stays allowed, or the binary would not get its file capabilities.
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_BIND_SERVICE{{ if .Values.kernelForwarding }}, BPF, NET_ADMIN{{ end }}]
          volumeMounts:
            - {name: config, mountPath: /etc/relayd, readOnly: true}
            - {name: secrets, mountPath: /run/relayd/secrets, readOnly: true}
            - {name: state, mountPath: /var/lib/relayd}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /run/relayd/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        - {name: secrets, secret: {secretName: {{ include "relayd.secret" . }}, defaultMode: 0440}}
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
