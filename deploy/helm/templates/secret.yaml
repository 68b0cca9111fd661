{{- if not .Values.existingSecret }}
{{- $secrets := .Values.secrets }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
stringData:
  state: {{ required "set secrets.state to an etcd:// URL, or name an existingSecret" $secrets.state | quote }}
  key: {{ required "set secrets.key" $secrets.key | quote }}
  worker-token: {{ required "set secrets.workerToken" $secrets.workerToken | quote }}
  connections.yaml: {{ toJson $secrets.connections | quote }}
  # Digests, so that a worker cannot learn the other roles' tokens.
  credentials: |
    submit sha256 {{ required "set secrets.submitToken" $secrets.submitToken | sha256sum }}
    worker sha256 {{ sha256sum $secrets.workerToken }}
    {{- with $secrets.readToken }}
    read sha256 {{ sha256sum . }}
    {{- end }}
{{- end }}
