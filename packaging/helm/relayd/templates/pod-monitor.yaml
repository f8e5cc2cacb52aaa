{{- if and .Values.podMonitor.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  # So the job is relayd, as the alerts expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "relayd.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      authorization:
        credentials: {name: {{ include "relayd.secret" . }}, key: admin-token}
{{- end }}
