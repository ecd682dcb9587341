{{- range $name := list "edge" "console" }}
{{- $role := dict "root" $ "role" $name }}
{{- $own := get $.Values $name }}
{{- if $own.route.enabled }}
{{- if not $own.route.parentRefs }}
{{- fail (printf "Set %s.route.parentRefs to your Gateway." $name) }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "runbreaker.metadata" $role | nindent 2 }}
  {{- with $own.route.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs: {{- toYaml $own.route.parentRefs | nindent 4 }}
  hostnames: [{{ required (printf "Set %s.route.host." $name) $own.route.host | quote }}]
  rules:
    - matches:
        {{- range include "runbreaker.paths" $role | splitList " " }}
        - path: {type: PathPrefix, value: {{ . }}}
        {{- end }}
      # These bound a whole reply, not its silences, and some gateways default to 15 s. Zero turns them off.
      timeouts: {request: 0s, backendRequest: 0s}
      backendRefs:
        - {name: {{ include "runbreaker.name" $role }}, port: {{ $own.service.port }}}
{{- end }}
{{- end }}
