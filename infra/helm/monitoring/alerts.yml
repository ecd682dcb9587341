# Prometheus alert rules. docs/operations.md says what to do about each.
# They expect the jobs runbreaker-edge, runbreaker-ledger and runbreaker-console, and tell deployments apart by the
# label `namespace`, where there is one.
groups:
  - name: runbreaker
    rules:
      - alert: RunbreakerNoEdge
        expr: >-
          (count by (namespace) (up{job=~"runbreaker-.+"}) unless count by (namespace) (runbreaker_edge_ready == 1))
          or absent(up{job=~"runbreaker-.+"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No edge is ready. No model call gets through.}

      - alert: RunbreakerCallsUnverifiable
        expr: sum by (namespace) (rate(runbreaker_edge_refusals_total{code="budget_unverifiable"}[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: Calls are refused with 503 because their spend cannot be verified.}

      - alert: RunbreakerEdgeCutOff
        expr: runbreaker_edge_log_silent_seconds > 30
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Edge {{ $labels.instance }} cannot reach Kafka."}

      - alert: RunbreakerPartitionsUnowned
        expr: >-
          sum by (namespace) (runbreaker_ledger_partitions) < max by (namespace) (runbreaker_ledger_partitions_expected)
          or (count by (namespace) (up{job=~"runbreaker-.+"}) unless count by (namespace) (runbreaker_ledger_partitions))
        for: 2m
        labels: {severity: critical}
        annotations: {summary: A ledger partition has no worker. Its organizations get 503.}

      - alert: RunbreakerPartitionStopped
        expr: increase(runbreaker_ledger_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "Partition {{ $labels.partition }} cannot apply a record. Its organizations get 503."}

      - alert: RunbreakerChainBroken
        expr: sum by (namespace) (increase(runbreaker_history_hash_mismatches_total[1h])) > 0
        labels: {severity: critical}
        annotations: {summary: A receipt does not fit its organization's hash chain.}

      - alert: RunbreakerProcessDown
        expr: up{job=~"runbreaker-.+"} == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job }} at {{ $labels.instance }} cannot be scraped."}

      - alert: RunbreakerRestarting
        expr: changes(process_start_time_seconds{job=~"runbreaker-.+"}[30m]) > 3
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job }} at {{ $labels.instance }} started {{ $value }} times in 30 minutes."}

      - alert: RunbreakerLedgerSlow
        expr: histogram_quantile(0.99, sum by (namespace, instance, le) (rate(runbreaker_ledger_delay_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Worker {{ $labels.instance }} applies commands {{ $value | humanizeDuration }} late. Edges give up at 2 s."}

      - alert: RunbreakerCommandsRejected
        expr: sum by (namespace) (increase(runbreaker_ledger_rejected_total[1h])) > 0
        labels: {severity: warning}
        annotations: {summary: The commands topic holds records that are no commands.}

      - alert: RunbreakerEdgeOverloaded
        expr: rate(runbreaker_edge_refusals_total{code="overloaded"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Edge {{ $labels.instance }} is refusing requests at one of its own limits."}

      - alert: RunbreakerProviderFailing
        expr: >-
          sum by (namespace) (rate(runbreaker_edge_calls_total{outcome=~"provider_error|broken|unreachable"}[5m]))
          / sum by (namespace) (rate(runbreaker_edge_calls_total[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of admitted calls fail at the provider."}

      - alert: RunbreakerSpendEstimated
        expr: >-
          sum by (namespace) (rate(runbreaker_edge_estimated_calls_total[30m]))
          / sum by (namespace) (rate(runbreaker_edge_calls_total[30m])) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of calls are charged an estimate."}

      - alert: RunbreakerHistoryDown
        expr: count by (namespace) (up{job=~"runbreaker-.+"}) unless count by (namespace) (runbreaker_history_up == 1)
        for: 5m
        labels: {severity: warning}
        annotations: {summary: No console is writing to ClickHouse. Budgets still hold; pages and webhooks stall.}

      - alert: RunbreakerHistoryBehind
        expr: sum by (namespace) (runbreaker_history_lag_records) > 10000
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "History is {{ $value | humanize }} records behind the ledger."}

      - alert: RunbreakerHistoryGap
        expr: sum by (namespace) (runbreaker_history_open_gaps) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Receipts are missing from the history.}

      - alert: RunbreakerWebhooksFailing
        expr: sum by (namespace) (runbreaker_webhooks_failing) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} webhooks keep failing, so their owners hear of no trip."}

      - alert: RunbreakerSignInsFailing
        expr: sum by (namespace) (increase(runbreaker_console_failed_sign_ins_total[10m])) > 50
        labels: {severity: warning}
        annotations: {summary: "The console refused {{ $value | humanize }} tokens in 10 minutes."}
