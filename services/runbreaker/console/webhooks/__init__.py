"""Signed webhooks: where they may go, their secrets, and their sending."""
