apiVersion: v1
kind: Service
metadata:
  name: {{ include "despina.name" . }}
  labels: {{- include "despina.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector: {{- include "despina.selector" . | nindent 4 }}
  ports:
    {{- /* Meshes and gateways read the protocol from appProtocol, or else from the port's name. */}}
    - name: http
      port: {{ int .Values.service.httpPort }}
      targetPort: http
      appProtocol: {{ if .Values.tls.secretName }}https{{ else }}http{{ end }}
    - name: grpc
      port: {{ int .Values.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ if .Values.tls.secretName }}https{{ else }}kubernetes.io/h2c{{ end }}
---
# The metrics port has no key, so it stays off the Service that a load balancer may publish.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "despina.name" . }}-metrics
  labels:
    {{- include "despina.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector: {{- include "despina.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8002, targetPort: metrics}
