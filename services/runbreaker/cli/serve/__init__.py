"""Commands that start runbreaker, or prepare a cluster for it."""
