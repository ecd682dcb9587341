"""Caps on keys, tags and organizations, and their windows."""
