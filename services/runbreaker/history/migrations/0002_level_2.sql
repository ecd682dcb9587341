-- Level 2's fields. Each column's default is its field's, so a row that a level 1 process wrote, or still writes, comes
-- back as it was hashed. The views keep their columns in their places, and gain theirs at the end.

-- `rebuild` copies rows with SELECT *, so these two tables must have the same columns in the same order.
ALTER TABLE runbreaker.receipts_set_aside
    ADD COLUMN IF NOT EXISTS spent_at Int64,
    ADD COLUMN IF NOT EXISTS provider LowCardinality(String),
    ADD COLUMN IF NOT EXISTS provider_request_id String,
    ADD COLUMN IF NOT EXISTS waited_ms Int64,
    ADD COLUMN IF NOT EXISTS duration_ms Int64,
    ADD COLUMN IF NOT EXISTS agent_id String,
    ADD COLUMN IF NOT EXISTS trace_id String,
    ADD COLUMN IF NOT EXISTS tools Array(String),
    ADD COLUMN IF NOT EXISTS step String;

ALTER TABLE runbreaker.receipt_log
    ADD COLUMN IF NOT EXISTS spent_at Int64,
    ADD COLUMN IF NOT EXISTS provider LowCardinality(String),
    ADD COLUMN IF NOT EXISTS provider_request_id String,
    ADD COLUMN IF NOT EXISTS waited_ms Int64,
    ADD COLUMN IF NOT EXISTS duration_ms Int64,
    ADD COLUMN IF NOT EXISTS agent_id String,
    ADD COLUMN IF NOT EXISTS trace_id String,
    ADD COLUMN IF NOT EXISTS tools Array(String),
    ADD COLUMN IF NOT EXISTS step String,
    ADD INDEX IF NOT EXISTS by_call call_id TYPE bloom_filter(0.001) GRANULARITY 4,
    ADD INDEX IF NOT EXISTS by_kind kind TYPE set(0) GRANULARITY 8,
    ADD INDEX IF NOT EXISTS by_estimated estimated TYPE minmax GRANULARITY 8,
    ADD INDEX IF NOT EXISTS by_spent_at spent_at TYPE minmax GRANULARITY 8;

-- This goes on in the background. Until it is done, queries read more and give the same.
ALTER TABLE runbreaker.receipt_log
    MATERIALIZE INDEX by_call, MATERIALIZE INDEX by_kind, MATERIALIZE INDEX by_estimated, MATERIALIZE INDEX by_spent_at;

ALTER TABLE runbreaker.receipt_marks ADD INDEX IF NOT EXISTS by_time stored_at TYPE minmax GRANULARITY 8;

ALTER TABLE runbreaker.run_states
    ADD COLUMN IF NOT EXISTS holds LowCardinality(String) DEFAULT 'limit',
    ADD COLUMN IF NOT EXISTS on_loop LowCardinality(String),
    ADD COLUMN IF NOT EXISTS at_line LowCardinality(String) DEFAULT 'trip',
    ADD COLUMN IF NOT EXISTS max_calls Int64,
    ADD COLUMN IF NOT EXISTS calls Int64,
    ADD COLUMN IF NOT EXISTS refusals Int64,
    ADD COLUMN IF NOT EXISTS paused_at Int64,
    ADD COLUMN IF NOT EXISTS looping_at Int64,
    ADD COLUMN IF NOT EXISTS code LowCardinality(String);

-- A level 1 correction does not say when its call was charged. This finds that, under the name ORG/CALL.
CREATE OR REPLACE VIEW runbreaker.undated_corrections SQL SECURITY INVOKER AS
SELECT concat(org_id, '/', call_id) AS name, min(recorded_at) AS first_at
FROM runbreaker.receipt_log
WHERE kind IN ('served', 'charged') AND (org_id, run_id, call_id) IN (
    SELECT org_id, run_id, call_id FROM runbreaker.receipt_log WHERE kind = 'corrected' AND spent_at = 0)
GROUP BY name;

CREATE OR REPLACE VIEW runbreaker.receipts SQL SECURITY INVOKER AS
WITH toDecimal128('0.000000001', 9) AS nano,
    (SELECT (groupArray(name), groupArray(first_at)) FROM runbreaker.undated_corrections) AS undated
SELECT
    org_id,
    seq,
    kind,
    fromUnixTimestamp64Milli(stored.recorded_at, 'UTC') AS recorded_at,
    run_id,
    key_id,
    call_id,
    tags,
    model,
    label,
    input_tokens,
    output_tokens,
    cache_read_tokens,
    cache_write_tokens,
    cost * nano AS cost_usd,
    hold * nano AS hold_usd,
    estimated,
    code,
    run_spent * nano AS run_spent_usd,
    run_held * nano AS run_held_usd,
    run_budget * nano AS run_budget_usd,
    actor,
    event,
    pricing,
    detail,
    hash,
    fromUnixTimestamp64Milli(
        multiIf(
            stored.spent_at != 0, stored.spent_at,
            kind != 'corrected', stored.recorded_at,
            transform(concat(org_id, '/', call_id), undated.1, undated.2, stored.recorded_at)
        ),
        'UTC'
    ) AS spent_at,
    provider,
    provider_request_id,
    waited_ms,
    duration_ms,
    agent_id,
    trace_id,
    tools,
    step
FROM runbreaker.receipt_log AS stored FINAL;

CREATE OR REPLACE VIEW runbreaker.runs SQL SECURITY INVOKER AS
WITH toDecimal128('0.000000001', 9) AS nano
SELECT
    org_id,
    stored.id AS id,
    stored.id AS run_id,
    key_id,
    state,
    mode,
    nullIf(ancestors[1], '') AS parent_id,
    ancestors,
    tags,
    budget * nano AS budget_usd,
    declared * nano AS declared_usd,
    clamp_reason,
    spent * nano AS spent_usd,
    own_spent * nano AS own_spent_usd,
    held * nano AS held_usd,
    fromUnixTimestamp64Milli(stored.opened_at, 'UTC') AS opened_at,
    fromUnixTimestamp64Milli(nullIf(stored.expires_at, 0), 'UTC') AS expires_at,
    fromUnixTimestamp64Milli(nullIf(stored.closed_at, 0), 'UTC') AS closed_at,
    seq,
    holds,
    on_loop,
    at_line,
    max_calls,
    calls,
    refusals,
    fromUnixTimestamp64Milli(nullIf(stored.paused_at, 0), 'UTC') AS paused_at,
    fromUnixTimestamp64Milli(nullIf(stored.looping_at, 0), 'UTC') AS looping_at,
    code
FROM runbreaker.run_states AS stored FINAL;

-- Retention has let go of an organization's receipts after `after_seq` up to `seq`, whose hash and time these are.
CREATE TABLE IF NOT EXISTS runbreaker.seals
(
    org_id LowCardinality(String),
    after_seq UInt64,
    seq UInt64,
    hash String,
    recorded_at Int64
)
ENGINE = ReplacingMergeTree(seq)
ORDER BY (org_id, after_seq)
SETTINGS old_parts_lifetime = 60;

-- What those receipts added up to. Rows are written before their seal, and count only once it is there.
CREATE TABLE IF NOT EXISTS runbreaker.sealed_spend
(
    org_id LowCardinality(String),
    day_start Int64,
    key_id LowCardinality(String),
    provider LowCardinality(String),
    model LowCardinality(String),
    label String,
    tags Map(String, String),
    after_seq UInt64,
    seq UInt64,
    cost Int64,
    calls Int64,
    input_tokens Int64,
    output_tokens Int64,
    cache_read_tokens Int64,
    cache_write_tokens Int64,
    estimated_cost Int64,
    tags_hash FixedString(16) MATERIALIZED sipHash128(tags)
)
ENGINE = ReplacingMergeTree
ORDER BY (org_id, day_start, key_id, provider, model, label, tags_hash, after_seq, seq)
SETTINGS old_parts_lifetime = 60;

CREATE OR REPLACE VIEW runbreaker.daily_totals SQL SECURITY INVOKER AS
WITH toDecimal128('0.000000001', 9) AS nano
SELECT
    org_id,
    fromUnixTimestamp64Milli(stored.day_start, 'UTC') AS day_start,
    key_id,
    provider,
    model,
    label,
    tags,
    cost * nano AS cost_usd,
    estimated_cost * nano AS estimated_usd,
    calls,
    input_tokens,
    output_tokens,
    cache_read_tokens,
    cache_write_tokens
FROM runbreaker.sealed_spend AS stored FINAL
WHERE (org_id, after_seq, seq) IN (SELECT org_id, after_seq, seq FROM runbreaker.seals FINAL);
