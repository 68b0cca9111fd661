{{- $role := list . "coordinator" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-coordinator
spec:
  serviceName: {{ .Release.Name }}-coordinator
  replicas: {{ .Values.coordinator.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "tranche.labels" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tranche.labels" $role | nindent 8 }}
      annotations:
        checksum/secrets: {{ toJson .Values.secrets | sha256sum }}
    spec:
      {{- include "tranche.pod" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tranche.labels" $role | nindent 14 }}
      containers:
        - name: coordinator
          {{- include "tranche.container" . | nindent 10 }}
          args:
            - coordinator
            - --listen=0.0.0.0:7420
            - --advertise=$(POD).{{ include "tranche.domain" $role }}:7420
            - --key-file=/secrets/key
            - --keep-runs={{ int .Values.coordinator.keepRuns }}
            {{- include "tranche.guard" . | nindent 12 }}
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: TRANCHE_STATE, valueFrom: {secretKeyRef: {name: {{ include "tranche.secret" . }}, key: state}}}
          ports: [{name: grpc, containerPort: 7420}]
          resources: {{ toJson .Values.coordinator.resources }}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: {{ .Values.tlsSecret }}}}
        - name: secrets
          secret:
            secretName: {{ include "tranche.secret" . }}
            items: [{key: key, path: key}, {key: credentials, path: credentials}]
