"""`runbreaker up` as a deployment."""

from tests.support.deployment import Deployment
from tests.support.processes import RUNBREAKER, Process, free_port


class Embedded(Deployment):
    """`settings` are further RUNBREAKER_* variables, such as the stand-in provider's. `process` can be restarted."""

    def __init__(self, folder, settings, *, program=RUNBREAKER):
        super().__init__(program)
        edge, console = free_port(), free_port()
        self.data = folder / "data"
        self.edges, self.console = [f"http://127.0.0.1:{edge}"], f"http://127.0.0.1:{console}"
        self.variables = {"RUNBREAKER_DATA": self.data}
        own = {
            "RUNBREAKER_EDGE_PORT": edge,
            "RUNBREAKER_CONSOLE_PORT": console,
            "RUNBREAKER_OWNER_TOKEN": self.owner_token,
            "RUNBREAKER_WEBHOOK_ALLOW_PRIVATE": "true",
            "RUNBREAKER_DRAIN_SECONDS": 20,
        }
        self.process = Process(["up"], self.variables | own | settings, folder / "up.log", [edge, console], program)

    def __enter__(self):
        try:
            self.process.start().wait_until_ready()
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.stop()
