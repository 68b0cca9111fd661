{{- range $role, $port := dict "coordinator" 7420 "worker" 7421 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tranche.labels" (list $ $role) | nindent 4 }}
  ports: [{name: grpc, port: {{ $port }}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "tranche.labels" (list $ $role) | nindent 6 }}
{{- end }}
