{{/*
The pod template of every role. Takes (dict "root" $ "role" NAME "stopSeconds" N), the last being the time that the
process needs after SIGTERM.
*/}}
{{- define "runbreaker.pod" -}}
{{- $values := .root.Values -}}
{{- $own := get $values .role -}}
{{- $files := include "runbreaker.files" . | fromJson -}}
{{- /* A stopping pod serves on until every proxy has heard that it is going. */ -}}
{{- $lingerSeconds := ternary 5 0 (has .role (list "edge" "console")) -}}
metadata:
  labels:
    {{- include "runbreaker.selector" . | nindent 4 }}
    {{- with $own.podLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with $own.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  # Links would set RUNBREAKER_EDGE_PORT=tcp://..., which is one of runbreaker's settings.
  enableServiceLinks: false
  automountServiceAccountToken: false
  restartPolicy: {{ ternary "Never" "Always" (eq .role "migrate") }}
  terminationGracePeriodSeconds: {{ add .stopSeconds $lingerSeconds }}
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with pick $own "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- if and (ne .role "migrate") (not (hasKey $own "topologySpreadConstraints")) }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "runbreaker.selector" . | nindent 10 }}
  {{- end }}
  containers:
    - name: {{ .role }}
      {{- $repository := required "Set image.repository to where you pushed the image of infra/Dockerfile." $values.image.repository }}
      image: {{ printf "%s:%s" $repository (coalesce $own.imageTag $values.image.tag .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args: [{{ .role }}{{ if $own.adopt }}, --adopt{{ end }}]
      env:
        {{- range $name, $value := include "runbreaker.settings" . | fromJson }}
        - name: RUNBREAKER_{{ upper $name }}
          {{- /* JSON keeps a large number out of exponent form. Kubernetes reads $$ as $, and expands $(NAME). */}}
          value: {{ ternary $value (toJson $value) (kindIs "string" $value) | replace "$" "$$" | quote }}
        {{- end }}
        {{- range $name, $_ := $files }}
        - name: RUNBREAKER_{{ upper $name }}_FILE
          value: /etc/runbreaker/{{ $name }}
        {{- end }}
        {{- with $own.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if ne .role "migrate" }}
      ports:
        - {name: http, containerPort: {{ include "runbreaker.port" . }}}
      startupProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 150
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
      {{- end }}
      {{- with $lingerSeconds }}
      lifecycle:
        preStop:
          sleep: {seconds: {{ . }}}
      {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      resources: {{- toYaml $own.resources | nindent 8 }}
      securityContext: {{- toYaml $values.securityContext | nindent 8 }}
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: tmp, mountPath: /tmp}
        {{- if $files }}
        - {name: secrets, mountPath: /etc/runbreaker, readOnly: true}
        {{- end }}
        {{- with $own.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    {{- if not (dig "persistence" "enabled" false $own) }}
    - {name: data, emptyDir: {}}
    {{- end }}
    - {name: tmp, emptyDir: {}}
    {{- if $files }}
    - name: secrets
      projected:
        defaultMode: 288 # 0440: readable through fsGroup.
        sources:
          {{- range $name, $file := $files }}
          - secret:
              name: {{ quote $file.secret }}
              items: [{key: {{ quote $file.key }}, path: {{ $name }}}]
          {{- end }}
    {{- end }}
    {{- with $own.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}
