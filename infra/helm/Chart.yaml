apiVersion: v2
name: runbreaker
description: A gateway that gives every AI agent run a budget in dollars. Needs a Kafka and a ClickHouse.
type: application
version: 0.1.0
appVersion: 0.1.0
# For the sleep action of the edge's preStop hook.
kubeVersion: ">=1.30.0-0"
