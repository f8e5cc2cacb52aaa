apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  {{- range $node, $address := .Values.publicAddresses }}
  {{ $node }}.toml: |
    {{ ternary "hostname" "public-ip" (empty $.Values.tls.hostname) }} = {{ toJson $address }}
    advertise = ["{{ ternary (printf "[%s]" $address) $address (contains ":" $address) }}:{{ $.Values.ports.peerRelay }}"]
    {{- include "relayd.options" $ | nindent 4 }}
    {{- $.Values.config | nindent 4 }}
  {{- else }}
  relayd.toml: |
    {{- include "relayd.options" . | nindent 4 }}
    {{- .Values.config | nindent 4 }}
  {{- end }}
  {{- with .Values.controlCA }}
  control-ca.pem: {{ toJson . }}
  {{- end }}
  {{- with .Values.database.ca }}
  database-ca.pem: {{ toJson . }}
  {{- end }}
