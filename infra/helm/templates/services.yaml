{{- range $name := list "edge" "console" }}
{{- $role := dict "root" $ "role" $name }}
{{- $service := (get $.Values $name).service }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "runbreaker.metadata" $role | nindent 2 }}
  {{- with $service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $service.type }}
  selector: {{- include "runbreaker.selector" $role | nindent 4 }}
  ports:
    - {name: http, port: {{ $service.port }}, targetPort: http}
{{- end }}
