{{/* 55 characters leave room for "-metrics" in a Service's name. */}}
{{- define "despina.name" -}}
{{- $name := ternary .Release.Name (printf "%s-despina" .Release.Name) (contains "despina" .Release.Name) -}}
{{- $name | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{- define "despina.selector" -}}
app.kubernetes.io/name: despina
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "despina.labels" -}}
{{ include "despina.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the values, a health route's last word, and the probe's timing. */}}
{{- define "despina.probe" -}}
{{- $values := index . 0 -}}
httpGet:
  path: /v2/health/{{ index . 1 }}
  port: http
  scheme: {{ if $values.tls.secretName }}HTTPS{{ else }}HTTP{{ end }}
  {{- with $values.probes.httpHeaders }}
  httpHeaders: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- with index . 2 }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* What values.schema.json cannot say, or not with a way forward. */}}
{{- define "despina.check" -}}
{{- $owned := dict
  "--http-port" "set service.httpPort"
  "--grpc-port" "set service.grpcPort"
  "--metrics-port" "the metrics Service needs 8002"
  "--allow-http" "the probes need HTTP"
  "--http-address" "the probes need the pod's address"
  "--http-use-ssl" "set tls.secretName"
  "--http-use-ssl-mutual" "the probes have no certificate"
  "--exit-timeout-secs" "set drain.exitTimeoutSeconds, which the grace period follows"
  "--api-key" "set apiKey.secretName, which keeps the key out of the pod's description"
-}}
{{- $models := or .Values.repository.url .Values.repository.volume -}}
{{- range .Values.extraArgs -}}
  {{- $flag := splitList "=" . | first -}}
  {{- with get $owned $flag -}}
    {{- fail (printf "extraArgs may not have %s: %s" $flag .) -}}
  {{- end -}}
  {{- if has $flag (list "--hub" "--llm" "--model-repository" "--model-store") -}}
    {{- $models = true -}}
  {{- end -}}
{{- end -}}
{{- if not $models -}}
  {{- fail "there are no models: set repository.url or repository.volume, or put --hub in extraArgs" -}}
{{- end -}}
{{- if and .Values.repository.url .Values.repository.volume -}}
  {{- fail "set repository.url or repository.volume, not both; a second --model-repository goes in extraArgs" -}}
{{- end -}}
{{- if and .Values.repository.subPath (not .Values.repository.volume) -}}
  {{- fail "repository.subPath is a folder of repository.volume, which is not set" -}}
{{- end -}}
{{- with .Values.autoscaling -}}
  {{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) -}}
    {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" -}}
  {{- end -}}
{{- end -}}
{{- end }}
