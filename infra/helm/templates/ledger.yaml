{{- $role := dict "root" . "role" "ledger" "stopSeconds" 60 -}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "runbreaker.metadata" $role | nindent 2 }}
spec:
  replicas: {{ .Values.ledger.replicas }}
  serviceName: {{ include "runbreaker.name" $role }}
  # Kafka assigns the partitions, so no worker waits for another to start. Updates still go one at a time.
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "runbreaker.selector" $role | nindent 6 }}
  template: {{- include "runbreaker.pod" $role | nindent 4 }}
  {{- with .Values.ledger.persistence }}
  {{- if .enabled }}
  # The volumes are caches. Kept past an uninstall, they could meet another Kafka's topics.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .size }}}
  {{- end }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "runbreaker.metadata" $role | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "runbreaker.selector" $role | nindent 4 }}
  ports:
    - {name: http, port: {{ include "runbreaker.port" $role }}, targetPort: http}
