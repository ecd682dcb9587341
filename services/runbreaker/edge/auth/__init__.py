"""Who is calling, and on which run."""
