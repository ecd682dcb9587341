"""The caller's side of HTTP: connections, request bodies, and the limits on both."""
