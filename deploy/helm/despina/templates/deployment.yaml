{{- include "despina.check" . -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- if .Values.gpus -}}
  {{- $_ := mergeOverwrite $resources (dict "limits" (dict .Values.gpuResource (int .Values.gpus))) -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "despina.name" . }}
  labels: {{- include "despina.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}{{/* or each upgrade would undo the autoscaler's choice */}}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ int .Values.progressDeadlineSeconds }}
  {{- if eq .Values.strategy.type "Recreate" }}{{/* Kubernetes refuses it beside the default rollingUpdate */}}
  strategy: {type: Recreate}
  {{- else }}
  strategy: {{- toYaml .Values.strategy | nindent 4 }}
  {{- end }}
  selector:
    matchLabels: {{- include "despina.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "despina.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      # The grace period includes preStop. The last 5 s are for finalizing the models after a drain that ran out.
      terminationGracePeriodSeconds: {{ add .Values.drain.preStopSeconds .Values.drain.exitTimeoutSeconds 5 }}
      # Models are code, and have no business with the cluster.
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.podSecurityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "serviceAccountName" "runtimeClassName" "imagePullSecrets" "nodeSelector" "tolerations"
        "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: despina
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [despina, serve]
          args:
            {{- if .Values.repository.url }}
            - {{ printf "--model-repository=%s" .Values.repository.url | quote }}
            {{- else if .Values.repository.volume }}
            - --model-repository=/models
            {{- end }}
            - --http-port=8000
            - --grpc-port=8001
            - --metrics-port=8002
            - --exit-timeout-secs={{ int .Values.drain.exitTimeoutSeconds }}
            {{- if .Values.tls.secretName }}
            {{- range list "http" "grpc" }}
            - --{{ . }}-use-ssl=true
            - --{{ . }}-server-cert=/secrets/tls/tls.crt
            - --{{ . }}-server-key=/secrets/tls/tls.key
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: HOME, value: /tmp}
            {{- with .Values.apiKey.secretName }}
            - name: DESPINA_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.apiKey.secretKey }}}
            {{- end }}
            {{- if .Values.credentials.googleSecretName }}
            - name: GOOGLE_APPLICATION_CREDENTIALS
              value: {{ printf "/secrets/google/%s" .Values.credentials.googleSecretKey | quote }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.credentials.envSecretName }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          startupProbe: {{- include "despina.probe" (list .Values "live" .Values.probes.startup) | nindent 12 }}
          livenessProbe: {{- include "despina.probe" (list .Values "live" .Values.probes.liveness) | nindent 12 }}
          readinessProbe: {{- include "despina.probe" (list .Values "ready" .Values.probes.readiness) | nindent 12 }}
          {{- with .Values.drain.preStopSeconds }}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int . | quote }}]
          {{- end }}
          # So that `kubectl describe` shows why a model did not load.
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $resources | nindent 12 }}
          {{- with .Values.securityContext }}
          securityContext: {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.repository.volume }}
            - name: models
              mountPath: /models
              readOnly: true
              {{- with .Values.repository.subPath }}
              subPath: {{ quote . }}
              {{- end }}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- end }}
            {{- if .Values.credentials.googleSecretName }}
            - {name: google, mountPath: /secrets/google, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tmp
          {{- .Values.temporaryVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- with .Values.repository.volume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.credentials.googleSecretName }}
        - name: google
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
