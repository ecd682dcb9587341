{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor.enabled }}
{{- /* An edge tells its spend only to a scrape that has this token. Every other figure needs none. */}}
{{- $own := dict "root" . "role" "metrics" }}
{{- $token := (include "runbreaker.files" (dict "root" . "role" "edge") | fromJson).metrics_token }}
{{- if eq $token.secret (include "runbreaker.name" $own) }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace $token.secret }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "runbreaker.metadata" $own | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $existing }}
{{- end }}
{{- range $name := list "edge" "ledger" "console" }}
{{- $role := dict "root" $ "role" $name "labels" $monitoring.serviceMonitor.labels }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "runbreaker.metadata" $role | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "runbreaker.selector" $role | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitoring.serviceMonitor.interval }}
      {{- if eq $name "edge" }}
      authorization:
        credentials: {name: {{ quote $token.secret }}, key: {{ quote $token.key }}}
      {{- end }}
      relabelings:
        # The alerts and the dashboard know the roles by these names, whatever the release is called.
        - {action: replace, targetLabel: job, replacement: runbreaker-{{ $name }}}
{{- end }}
{{- end }}
{{- if $monitoring.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "runbreaker.metadata" (dict "root" . "role" "alerts" "labels" $monitoring.prometheusRule.labels) | nindent 2 }}
spec: {{- .Files.Get "monitoring/alerts.yml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "runbreaker.metadata" (dict "root" . "role" "dashboard" "labels" $monitoring.dashboard.labels) | nindent 2 }}
data:
  runbreaker.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
