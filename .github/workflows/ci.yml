name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with: {persist-credentials: false, fetch-depth: 0} # tests/compat installs the released commit
      - uses: actions/setup-python@v7
        with: {python-version: "3.11"}
      - uses: mamba-org/setup-micromamba@v3
        with: {init-shell: none}
      - run: .ci/run

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    defaults:
      run: {shell: bash}
    steps:
      - uses: actions/checkout@v7
        with: {persist-credentials: false}
      - name: Start, as docs/deploy.md says
        run: |
          infra/make-env.sh
          docker compose up --build --wait --wait-timeout 600
          grep -E '^(RUNBREAKER_OWNER_TOKEN|CLICKHOUSE_PASSWORD)=' .env >>"$GITHUB_ENV"
      - name: Smoke test
        run: python3 infra/smoke.py
      - name: A subscriber on the host reads the trip from Kafka
        run: |
          docker run --rm --network host "$(docker compose config --images kafka)" \
            /opt/kafka/bin/kafka-console-consumer.sh --bootstrap-server 127.0.0.1:9092 --topic runbreaker.trips \
            --from-beginning --max-messages 1 --timeout-ms 60000 >trip.avro
          grep --text --quiet smoke- trip.avro
      - name: Back up, erase and restore, as docs/operations.md says
        run: |
          volumes=(--volume runbreaker_kafka:/v/kafka --volume runbreaker_clickhouse:/v/clickhouse)
          docker compose stop
          docker run --rm "${volumes[@]}" debian:bookworm-slim tar -C /v -cz . >backup.tar.gz
          docker compose down --volumes
          docker compose create
          docker run --rm -i "${volumes[@]}" debian:bookworm-slim tar -C /v -xz <backup.tar.gz
          docker compose up --wait --wait-timeout 600
          python3 infra/smoke.py
      - name: ClickHouse, asked from the host, has both charges, and the chains verify
        run: |
          spent=$(curl --fail-with-body --user "runbreaker:$CLICKHOUSE_PASSWORD" http://127.0.0.1:8123 \
            --data 'SELECT sum(cost_usd) FROM runbreaker.receipts')
          test "$spent" = 0.000002
          docker compose exec -T console runbreaker verify
      - name: Logs
        if: failure()
        run: docker compose ps --all && docker compose logs --no-color

  embedded-image:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
        with: {persist-credentials: false}
      - name: Smoke test of `runbreaker up` in one container
        run: |
          docker build --file infra/Dockerfile --target embedded --tag runbreaker:embedded .
          RUNBREAKER_OWNER_TOKEN=$(openssl rand -hex 32)
          export RUNBREAKER_OWNER_TOKEN
          docker run --detach --init --name runbreaker --env RUNBREAKER_OWNER_TOKEN \
            --publish 127.0.0.1:8400-8401:8400-8401 runbreaker:embedded
          curl --fail --retry 60 --retry-delay 2 --retry-all-errors http://127.0.0.1:8401/readyz
          python3 infra/smoke.py
      - name: Logs
        if: failure()
        run: docker logs runbreaker
