"""A real Prometheus that scrapes the roles each second, with the project's alert rules loaded."""

import json
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager

import yaml

from infra.local.kafka import free_ports
from tests.deploy.tools import ROOT, serving, tool

ALERTS = ROOT / "infra/helm/monitoring/alerts.yml"
DASHBOARD = ROOT / "infra/helm/monitoring/dashboard.json"


def alert_rules():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def dashboard_queries():
    """With Grafana's variables as they stand when the dashboard is first opened."""
    text = DASHBOARD.read_text().replace("$namespace", ".*").replace("$__rate_interval", "1m").replace("$__range", "3h")
    return [target["expr"] for panel in json.loads(text)["panels"] for target in panel.get("targets", [])]


class Prometheus:
    def __init__(self, server, address):
        self.wait_until, self._address = server.wait_until, address

    def ask(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with urllib.request.urlopen(url, timeout=60) as reply:
                return json.load(reply)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None

    def query(self, expression):
        return self.ask("query", query=expression)["result"]

    def alerts(self):
        """The names of those whose condition holds, whether or not it has for long enough to fire."""
        return {alert["labels"]["alertname"] for alert in self.ask("alerts")["alerts"]}


@contextmanager
def scraping(targets, folder, token):
    jobs = [{"job_name": f"runbreaker-{role}", "static_configs": [{"targets": [at]}]} for role, at in targets.items()]
    jobs = [job | {"authorization": {"credentials": token}} for job in jobs]
    often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": often, "rule_files": [str(ALERTS)], "scrape_configs": jobs}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    with serving([tool("prometheus"), f"--web.listen-address={address}"], folder / "log", cwd=folder, env={}) as server:
        server.wait_until(lambda: "Server is ready" in server.log.read_text())
        yield Prometheus(server, address)
