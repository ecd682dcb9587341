{{- $role := dict "root" . "role" "console" "stopSeconds" (add .Values.console.settings.console_drain_seconds 50) -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "runbreaker.metadata" $role | nindent 2 }}
spec:
  replicas: {{ .Values.console.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "runbreaker.selector" $role | nindent 6 }}
  template: {{- include "runbreaker.pod" $role | nindent 4 }}
