# Lists the pods for the mesh. Clients dial the nodes' own addresses, from the DERP map.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  clusterIP: None
  # A pod needs its links before it takes clients, and until the last has left.
  publishNotReadyAddresses: true
  selector: {{- include "relayd.selector" . | nindent 4 }}
  ports:
    - {name: derp, port: {{ .Values.ports.derp }}}
    - {name: admin, port: {{ .Values.ports.admin }}}
