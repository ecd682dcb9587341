# The chart creates no Secret. Each {secret, key} below names an existing one, which is mounted as a file in the pods
# that need it and in no others.

image:
  # No public registry has the image. Build infra/Dockerfile and push it to one of yours.
  repository: runbreaker
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

kafka:
  # HOST:PORT, separated by commas.
  bootstrapServers: kafka:9092
  topicPrefix: runbreaker
  tls:
    enabled: false
    # Unset, the system's authorities are trusted.
    ca: {secret: "", key: ca.crt}
    # For mutual TLS.
    certificate: {secret: "", key: tls.crt}
    privateKey: {secret: "", key: tls.key}
  sasl:
    # PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, or OAUTHBEARER with its source of tokens under `settings`.
    mechanism: ""
    username: ""
    password: {secret: "", key: kafka-password}

clickhouse:
  # https://USER@HOST:8443 for TLS, or http://USER@HOST:8123. The password is given apart.
  url: http://clickhouse:8123
  password: {secret: "", key: clickhouse-password}
  # Unset, the system's authorities are trusted.
  ca: {secret: "", key: ca.crt}

# Any other setting for every role, named as its flag is but with underscores. Each role has its own `settings` too.
settings:
  log_format: json

# No role uses Kubernetes' API, so no token is mounted. Default: the namespace's default account.
serviceAccountName: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# Each of migrate, ledger, edge and console also takes:
#   imageTag        overrides image.tag, to upgrade one role before another
#   secretSettings  a setting read from a Secret: NAME: {secret, key} sets RUNBREAKER_NAME_FILE
#   extraEnv, extraVolumes, extraVolumeMounts, podAnnotations, podLabels,
#   nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName

migrate:
  # Runs before every install and upgrade.
  enabled: true
  # The last step of an upgrade, after which there is no rolling back. Set it for that one `helm upgrade`.
  adopt: false
  # Such as partitions (fixed for good by the first run), replication_factor and events_retention_days.
  settings: {}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}

ledger:
  # Workers beyond the number of partitions wait as spares.
  replicas: 2
  settings: {}
  # A cache of Kafka's changelogs. Without it, every start restores the whole of each table.
  persistence:
    enabled: true
    size: 10Gi
    # Default: the cluster's default class.
    storageClass: ""
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}

edge:
  # Used when autoscaling is off.
  replicas: 2
  autoscaling:
    enabled: true
    minReplicas: 2
    maxReplicas: 10
    # Of the CPU request. An edge is one process, so it can use one core.
    targetCPUUtilization: 70
  # A pod's grace period follows from drain_seconds.
  settings:
    drain_seconds: 600
  # Such as: openai_api_key: {secret: runbreaker, key: openai-api-key}
  secretSettings: {}
  service: {type: ClusterIP, port: 8400, annotations: {}}
  ingress:
    enabled: false
    className: ""
    host: ""
    # A kubernetes.io/tls Secret for the host.
    tlsSecret: ""
    # For ingress-nginx: batch files of 256 MiB, replies that stay silent for an hour, and each event passed on at once.
    # Also give the controller `worker-shutdown-timeout: 4500s`, or each reload ends calls after 240 s.
    annotations:
      nginx.ingress.kubernetes.io/proxy-body-size: 257m
      nginx.ingress.kubernetes.io/proxy-buffering: "off"
      nginx.ingress.kubernetes.io/proxy-buffer-size: 16k
      nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
      nginx.ingress.kubernetes.io/proxy-read-timeout: "4500"
      nginx.ingress.kubernetes.io/proxy-send-timeout: "4500"
  # A Gateway API HTTPRoute, in place of the Ingress. `tls` says whether the Gateway's listener is HTTPS.
  route: {enabled: false, parentRefs: [], host: "", tls: true, annotations: {}}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}

console:
  replicas: 2
  # The token of the first Owner.
  ownerToken: {secret: runbreaker, key: owner-token}
  # Webhooks' signing secrets are derived from it. At least 16 characters.
  webhookKey: {secret: runbreaker, key: webhook-key}
  settings:
    console_drain_seconds: 10
  service: {type: ClusterIP, port: 8401, annotations: {}}
  ingress:
    enabled: false
    className: ""
    host: ""
    tlsSecret: ""
    # For ingress-nginx: event streams stay open and unbuffered.
    annotations:
      nginx.ingress.kubernetes.io/proxy-buffering: "off"
      nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
  route: {enabled: false, parentRefs: [], host: "", tls: true, annotations: {}}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

networkPolicy:
  enabled: true
  # Who may connect, as NetworkPolicy peers. An empty list admits anyone.
  edgeFrom: []
  consoleFrom: []
  # Who may reach the ledger, which serves only probes and metrics. These peers are added to the other two lists
  # where those are not empty, since each role has one port.
  metricsFrom: []
  # Limits where each role may connect to: DNS, and those of the lists below that it needs.
  egress:
    enabled: false
    # NetworkPolicy egress rules. Kafka's must cover the brokers' advertised ports, not only the bootstrap's.
    kafka:
      - ports: [{port: 9092}, {port: 9093}]
    clickhouse:
      - ports: [{port: 8123}, {port: 8443}]
    providers:
      - ports: [{port: 443}]
    webhooks:
      - ports: [{port: 443}]

monitoring:
  # These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
  # The chart makes a Secret with the token by which Prometheus reads an edge's spend. `helm template` makes a new one
  # each time, so with Argo CD or the like, name your own in edge.secretSettings.metrics_token.
  serviceMonitor: {enabled: false, interval: 15s, labels: {}}
  prometheusRule: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
