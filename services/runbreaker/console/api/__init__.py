"""The JSON API under /api/v1: routes over the actions, the event stream and the OpenAPI description."""
