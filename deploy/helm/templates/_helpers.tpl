{{- define "tranche.secret" -}}
{{ .Values.existingSecret | default .Release.Name }}
{{- end }}

{{/* These take a list of the root context and the role. */}}
{{- define "tranche.labels" -}}
app.kubernetes.io/name: tranche
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tranche.domain" -}}
{{ (first .).Release.Name }}-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{- define "tranche.coordinators" -}}
{{- range $index := until (int .Values.coordinator.replicas) -}}
{{ if $index }},{{ end }}https://{{ $.Release.Name }}-coordinator-{{ $index }}.{{ include "tranche.domain" (list $ "coordinator") }}:7420
{{- end -}}
{{- end }}

{{- define "tranche.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The kubelet's gRPC probe has no TLS. A standby counts as ready, or it would stall every rollout. */}}
{{- define "tranche.container" -}}
image: {{ .Values.image | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
readinessProbe: {tcpSocket: {port: grpc}, periodSeconds: 5}
livenessProbe: {tcpSocket: {port: grpc}, periodSeconds: 10, failureThreshold: 6}
{{- end }}

{{- define "tranche.guard" -}}
- --tls-cert=/tls/tls.crt
- --tls-key=/tls/tls.key
- --credentials=/secrets/credentials
{{- end }}
