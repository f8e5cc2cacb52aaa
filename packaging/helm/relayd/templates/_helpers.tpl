{{- define "relayd.selector" -}}
app.kubernetes.io/name: relayd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "relayd.secret" -}}
{{ .Values.existingSecret | default .Release.Name }}
{{- end }}

{{/* What the configs of all pods have in common. */}}
{{- define "relayd.options" -}}
{{- $values := .Values -}}
{{- if ne (empty $values.tls.secretName) (empty $values.tls.hostname) }}
{{- fail "set both tls.secretName and tls.hostname, or neither" }}
{{- end }}
{{- if regexMatch "^[^/]*//[^/@]*:[^/@]*@|password=" $values.database.url }}
{{- fail "database.url goes into a ConfigMap; give its password as database.password" }}
{{- end -}}
listen = ":{{ $values.ports.derp }}"
stun = ":{{ $values.ports.stun }}"
peer-relay = ":{{ $values.ports.peerRelay }}"
admin = ":{{ $values.ports.admin }}"
admin-token-file = "/run/relayd/secrets/admin-token"
log-format = "json"
kernel-forwarding = {{ ternary "on" "off" $values.kernelForwarding | toJson }}
control-url = {{ $values.controlURL | default "https://controlplane.tailscale.com" | toJson }}
auth-key-file = "/run/relayd/secrets/auth-key"
{{- if hasPrefix "tskey-client-" $values.authKey }}
advertise-tags = ["tag:relay"]
{{- end }}
{{- if $values.controlCA }}
control-ca = "/etc/relayd/control-ca.pem"
{{- end }}
mesh-key-file = "/run/relayd/secrets/mesh-key"
{{- if $values.tls.secretName }}
cert = "/run/relayd/tls/tls.crt"
key = "/run/relayd/tls/tls.key"
hostname = {{ $values.tls.hostname | toJson }}
mesh-with = [{{ printf "%s:%v/%s" $values.tls.hostname $values.ports.derp .Release.Name | toJson }}]
{{- else }}
mesh-with = ["{{ .Release.Name }}:{{ $values.ports.derp }}"]
{{- end }}
{{- with $values.database.url }}
{{- $trust := printf "%ssslrootcert=/etc/relayd/database-ca.pem" (ternary "&" "?" (contains "?" .)) }}
database = {{ print . (ternary "" $trust (empty $values.database.ca)) | toJson }}
database-password-file = "/run/relayd/secrets/database-password"
{{- end }}
{{- end }}
