{{- range $name := list "edge" "ledger" "console" }}
{{- $role := dict "root" $ "role" $name }}
{{- $budget := (get $.Values $name).disruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "runbreaker.metadata" $role | nindent 2 }}
spec:
  maxUnavailable: {{ $budget.maxUnavailable }}
  # A pod that is not ready serves nobody, and must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "runbreaker.selector" $role | nindent 6 }}
{{- end }}
{{- end }}
