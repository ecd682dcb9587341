{{- range $name := list "edge" "console" }}
{{- $role := dict "root" $ "role" $name }}
{{- $ingress := (get $.Values $name).ingress }}
{{- if $ingress.enabled }}
{{- $host := required (printf "Set %s.ingress.host." $name) $ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "runbreaker.metadata" $role | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          {{- range include "runbreaker.paths" $role | splitList " " }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "runbreaker.name" $role }}
                port: {name: http}
          {{- end }}
{{- end }}
{{- end }}
