ALTER TABLE runbreaker.run_states
    ADD COLUMN IF NOT EXISTS output_limited Int64,
    ADD COLUMN IF NOT EXISTS blocked_by LowCardinality(String),
    ADD COLUMN IF NOT EXISTS tripped_sub_runs Int64,
    ADD COLUMN IF NOT EXISTS idle_at Int64;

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
    code,
    output_limited,
    nullIf(stored.blocked_by, '') AS blocked_by,
    tripped_sub_runs,
    fromUnixTimestamp64Milli(nullIf(stored.idle_at, 0), 'UTC') AS idle_at
FROM runbreaker.run_states AS stored FINAL;
