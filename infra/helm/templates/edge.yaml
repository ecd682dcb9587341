{{- $edge := .Values.edge -}}
{{- /* After the drain, the edge still has to write its last settlements. */ -}}
{{- $role := dict "root" . "role" "edge" "stopSeconds" (add $edge.settings.drain_seconds 30) -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "runbreaker.metadata" $role | nindent 2 }}
spec:
  {{- if not $edge.autoscaling.enabled }}
  replicas: {{ $edge.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{- include "runbreaker.selector" $role | nindent 6 }}
  template: {{- include "runbreaker.pod" $role | nindent 4 }}
{{- if $edge.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "runbreaker.metadata" $role | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "runbreaker.name" $role }}}
  minReplicas: {{ $edge.autoscaling.minReplicas }}
  maxReplicas: {{ $edge.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $edge.autoscaling.targetCPUUtilization }}}
  behavior:
    # An edge full of slow streams looks idle, and stopping it cuts those that outlast the drain.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
