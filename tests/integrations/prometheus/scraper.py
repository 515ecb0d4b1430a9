"""A real Prometheus on loopback, and the monitoring files that Despina ships."""

import contextlib
import json
import subprocess
from urllib.parse import urlencode

import yaml

from tests.support.installing import CHECKOUT
from tests.support.server import free_ports, request, wait_for

DASHBOARD = json.loads((CHECKOUT / "deploy/monitoring/dashboard.json").read_text())
RULES_FILE = CHECKOUT / "deploy/monitoring/alerts.yaml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(RULES_FILE.read_text())["groups"] for rule in group["rules"]}


class Prometheus:
    def __init__(self):
        self.address = f"127.0.0.1:{free_ports(1)[0]}"

    def get(self, route, **parameters):
        reply = request(self.address, "GET", f"/api/v1/{route}?{urlencode(parameters)}")
        assert reply.status == 200, reply.body
        return reply.json()["data"]

    def query(self, expression):
        """The labels and the present value of each series."""
        return [(each["metric"], float(each["value"][1])) for each in self.get("query", query=expression)["result"]]


@contextlib.contextmanager
def scraping(folder, *servers):
    """A Prometheus that has scraped each of the servers."""
    prometheus = Prometheus()
    job = {"job_name": "inference", "scrape_interval": "500ms"}
    job["static_configs"] = [{"targets": [server.metrics_address for server in servers]}]
    (folder / "config.yml").write_text(json.dumps({"scrape_configs": [job]}))
    command = ["prometheus", "--config.file=config.yml", "--storage.tsdb.path=data"]
    command.append(f"--web.listen-address={prometheus.address}")

    def has_scraped():
        assert process.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(ConnectionError):
            is_ready = request(prometheus.address, "GET", "/-/ready").status == 200
            return is_ready and len(prometheus.query("up == 1")) == len(servers)

    with (folder / "log").open("wb") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            wait_for(has_scraped, "a scrape")
            yield prometheus
        finally:
            process.kill()
