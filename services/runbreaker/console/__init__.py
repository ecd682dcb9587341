"""The console: API, pages, server-sent events and webhooks."""
