# A deployment with every part turned on. Copy it, and keep what you need.
image:
  repository: registry.example.com/runbreaker

kafka:
  bootstrapServers: kafka-0.example.com:9093,kafka-1.example.com:9093,kafka-2.example.com:9093
  tls:
    enabled: true
    ca: {secret: kafka-ca}
  sasl:
    mechanism: SCRAM-SHA-512
    username: runbreaker
    password: {secret: runbreaker}

clickhouse:
  url: https://runbreaker@clickhouse.example.com:8443
  password: {secret: runbreaker}
  ca: {secret: clickhouse-ca}

migrate:
  settings: {partitions: 12, replication_factor: 3}

ledger:
  replicas: 3

edge:
  secretSettings:
    openai_api_key: {secret: runbreaker, key: openai-api-key}
  settings:
    upstreams:
      vllm: {base_url: "http://vllm.models.svc:8000/v1"}
  ingress: {enabled: true, className: nginx, host: llm.example.com, tlsSecret: runbreaker-tls}

console:
  ingress: {enabled: true, className: nginx, host: runbreaker.example.com, tlsSecret: runbreaker-tls}

networkPolicy:
  consoleFrom:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress-nginx}}
  metricsFrom:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  egress:
    enabled: true
    providers:
      - ports: [{port: 443}]
      - to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: models}}}]
        ports: [{port: 8000}]

monitoring:
  serviceMonitor: {enabled: true}
  prometheusRule: {enabled: true}
  dashboard: {enabled: true}
