-- Columns are named and typed as the ledger's messages are: money in nano-dollars, time in Unix milliseconds.
-- That keeps a receipt exactly as it was hashed. The views at the end turn them into dollars and times.

-- One copy of each receipt, read in two ways. The key cuts an organization's chain into stretches of 131,072
-- receipts and sorts each stretch by run: a range of seq lies in few stretches, and a run in few granules of each.
CREATE TABLE IF NOT EXISTS runbreaker.receipt_log
(
    org_id LowCardinality(String),
    seq UInt64 CODEC(Delta, LZ4),
    kind LowCardinality(String),
    recorded_at Int64 CODEC(Delta, LZ4),
    run_id String,
    key_id LowCardinality(String),
    call_id String,
    tags Map(String, String),
    model LowCardinality(String),
    label String,
    input_tokens Int64,
    output_tokens Int64,
    cache_read_tokens Int64,
    cache_write_tokens Int64,
    cost Int64,
    hold Int64,
    estimated Bool,
    code LowCardinality(String),
    run_spent Int64,
    run_held Int64,
    run_budget Int64,
    actor String,
    event LowCardinality(String),
    pricing String,
    detail Map(String, String),
    hash String,
    stored_at DateTime64(6, 'UTC') MATERIALIZED now64(6),
    INDEX by_time fromUnixTimestamp64Milli(recorded_at, 'UTC') TYPE minmax GRANULARITY 16,
    INDEX by_run run_id TYPE bloom_filter(0.01) GRANULARITY 1
)
ENGINE = ReplacingMergeTree(stored_at)
PARTITION BY toYYYYMM(fromUnixTimestamp64Milli(recorded_at, 'UTC'))
ORDER BY (org_id, intDiv(seq, 131072), run_id, seq)
SETTINGS index_granularity = 1024, min_bytes_for_wide_part = 67108864, old_parts_lifetime = 60;

-- What `runbreaker rebuild` took out of receipt_log, because the log does not have it.
CREATE TABLE IF NOT EXISTS runbreaker.receipts_set_aside AS runbreaker.receipt_log
ENGINE = MergeTree
PARTITION BY tuple()
ORDER BY (org_id, seq);

-- Where the rare receipts are: public events, and changes made by someone. An organization's one `head` row says up
-- to which seq everything is stored. A batch's marks are written after its receipts, in one insert with its heads.
CREATE TABLE IF NOT EXISTS runbreaker.receipt_marks
(
    org_id LowCardinality(String),
    mark Enum8('head' = 0, 'event' = 1, 'change' = 2),
    seq UInt64,
    run_id String,
    event LowCardinality(String),
    hash String,
    place UInt64 MATERIALIZED if(mark = 'head', 0, seq),
    stored_at DateTime64(6, 'UTC') MATERIALIZED now64(6)
)
ENGINE = ReplacingMergeTree(seq)
ORDER BY (org_id, mark, place)
SETTINGS index_granularity = 1024, old_parts_lifetime = 60;

-- Each run as its latest receipt left it. FINAL stops early only when it reads forwards, so the key runs backwards.
CREATE TABLE IF NOT EXISTS runbreaker.run_states
(
    org_id LowCardinality(String),
    id String,
    seq UInt64,
    key_id LowCardinality(String),
    state LowCardinality(String),
    mode LowCardinality(String),
    ancestors Array(String),
    tags Map(String, String),
    budget Int64,
    declared Int64,
    clamp_reason LowCardinality(String),
    spent Int64,
    own_spent Int64,
    held Int64,
    opened_at Int64,
    expires_at Int64,
    closed_at Int64,
    newest_first Int64 MATERIALIZED -opened_at,
    stored_at DateTime64(6, 'UTC') MATERIALIZED now64(6)
)
ENGINE = ReplacingMergeTree(seq)
ORDER BY (org_id, newest_first, id)
SETTINGS index_granularity = 1024, min_bytes_for_wide_part = 67108864, old_parts_lifetime = 60;

-- Finds a run's place in run_states from its own id (depth 0), its parent's (depth 1) or a further ancestor's.
CREATE TABLE IF NOT EXISTS runbreaker.run_tree
(
    org_id LowCardinality(String),
    root_id String,
    depth UInt8,
    newest_first Int64,
    id String
)
ENGINE = ReplacingMergeTree
ORDER BY (org_id, root_id, depth, newest_first, id)
SETTINGS index_granularity = 1024, min_bytes_for_wide_part = 67108864, old_parts_lifetime = 60;

CREATE TABLE IF NOT EXISTS runbreaker.webhook_deliveries
(
    org_id LowCardinality(String),
    webhook_id String,
    seq UInt64,
    attempt UInt32,
    type LowCardinality(String),
    attempted_at Int64,
    outcome LowCardinality(String),
    status UInt16,
    error String,
    duration_ms UInt32,
    next_attempt_at Int64
)
ENGINE = ReplacingMergeTree
ORDER BY (org_id, webhook_id, seq, attempt)
SETTINGS index_granularity = 1024, old_parts_lifetime = 60;

CREATE TABLE IF NOT EXISTS runbreaker.webhook_positions
(
    org_id LowCardinality(String),
    webhook_id String,
    seq UInt64
)
ENGINE = ReplacingMergeTree(seq)
ORDER BY (org_id, webhook_id)
SETTINGS old_parts_lifetime = 60;

CREATE OR REPLACE VIEW runbreaker.receipts SQL SECURITY INVOKER AS
WITH toDecimal128('0.000000001', 9) AS nano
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
    hash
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
    fromUnixTimestamp64Milli(stored.expires_at, 'UTC') AS expires_at,
    fromUnixTimestamp64Milli(nullIf(stored.closed_at, 0), 'UTC') AS closed_at,
    seq
FROM runbreaker.run_states AS stored FINAL;
