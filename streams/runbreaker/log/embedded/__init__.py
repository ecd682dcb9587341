"""The log of `runbreaker up`: one SQLite file, with the ledger in the same process as the edge."""
