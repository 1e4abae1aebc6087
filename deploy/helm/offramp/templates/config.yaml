apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "offramp.name" (list $ "config") }}
  labels: {{- include "offramp.labels" $ | nindent 4 }}
data:
  offramp.toml: {{ include "offramp.config" $ | toJson }}
