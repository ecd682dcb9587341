"""A client for agent code. It needs the standard library only."""
