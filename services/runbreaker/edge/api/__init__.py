"""The edge's own routes, under /runbreaker/v1."""
