"""The console's own Prometheus metrics. The history's sink declares its own."""

from typing import Final

from prometheus_client import Counter, Gauge, Histogram

REQUESTS: Final = Counter("runbreaker_console_requests", "API requests answered.", ["status"])
REQUEST_SECONDS: Final = Histogram("runbreaker_console_request_seconds", "Time to answer an API request.")
FAILED_SIGN_INS: Final = Counter("runbreaker_console_failed_sign_ins", "Tokens refused, on the API and the pages.")
SUBSCRIBERS: Final = Gauge("runbreaker_console_subscribers", "Open event streams.")
DELIVERIES: Final = Counter("runbreaker_webhook_deliveries", "Webhook attempts, by how they ended.", ["outcome"])
FAILING_WEBHOOKS: Final = Gauge("runbreaker_webhooks_failing", "Webhooks whose present event is being retried.")

for _status in ("200", "500", "503"):
    REQUESTS.labels(_status)
for _outcome in ("delivered", "retrying", "failed"):
    DELIVERIES.labels(_outcome)
