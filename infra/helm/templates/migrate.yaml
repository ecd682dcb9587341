{{- if .Values.migrate.enabled }}
{{- $role := dict "root" . "role" "migrate" "stopSeconds" 30 }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "runbreaker.metadata" $role | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    # A job that failed stays, for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template: {{- include "runbreaker.pod" $role | nindent 4 }}
{{- end }}
