{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor.enabled }}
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
