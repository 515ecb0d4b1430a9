{{- if .Values.podDisruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "despina.name" . }}
  labels: {{- include "despina.labels" . | nindent 4 }}
spec:
  # Not minAvailable, with which a single replica would keep its node from ever being drained.
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "despina.selector" . | nindent 6 }}
{{- end }}
