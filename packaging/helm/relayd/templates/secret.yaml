{{- if not .Values.existingSecret }}
{{- $kept := dig "data" dict (lookup "v1" "Secret" .Release.Namespace .Release.Name) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
data:
  auth-key: {{ .Values.authKey | b64enc | default (get $kept "auth-key") | required "set authKey, or existingSecret" | quote }}
  {{- range tuple "mesh-key" "admin-token" }}
  {{ . }}: {{ get $kept . | default (randBytes 32 | sha256sum | b64enc) | quote }}
  {{- end }}
  database-password: {{ toString .Values.database.password | b64enc | default (get $kept "database-password") | quote }}
{{- end }}
