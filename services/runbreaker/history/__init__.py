"""The history in ClickHouse: migrations, the sink and the queries."""
