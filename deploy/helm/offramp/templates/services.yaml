{{- /* These wait for no handler, so they stop within seconds whatever shutdown_timeout is. */ -}}
{{- range $service := list "prioritizer" "committer" "lag-monitor" "console" }}
{{- $own := get $.Values.services $service | default dict }}
{{ include "offramp.workload" (dict "root" $ "service" $service "queue" "" "own" $own "grace" 30 "scaled" false) }}
{{- end }}
---
{{- $console := include "offramp.name" (list $ "console") }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $console }}
  labels: {{- include "offramp.labels" $ | nindent 4 }}
spec:
  selector:
    offramp/deployment: {{ $console }}
  ports:
    - { name: http, port: 8470, targetPort: http }
