"""`wcacl serve` in a process of its own, and a client for the port that it reports."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 120  # seconds
# What a machine that only serves exports does not have.
FOR_TRAINING = [
    "torch",
    "transformers",
    "scipy",
    "sklearn",
    "pydantic",
    "rich",
    "tomli_w",
    "pyarrow",
    "psutil",
]


def command(*arguments, without=(), prelude=""):
    """`wcacl ARGUMENTS` in a new Python, in which the libraries `without` cannot be imported."""
    script = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
sys.modules.update(dict.fromkeys({list(without)!r}))
{prelude}
from wcacl_fast.cli import main
sys.exit(main())
"""
    return [sys.executable, "-c", script, *map(str, arguments)]


class Server:
    def __init__(self, *arguments, **options):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            command("serve", *arguments, **options),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        announcement = self.process.stdout.readline()
        assert announcement.startswith("Serving at "), self.log()
        self.url = announcement.split()[-1]
        self.address = urlsplit(self.url).hostname, urlsplit(self.url).port

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process, self._log:
            self.process.kill()

    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def connection(self):
        return HTTPConnection(*self.address, timeout=PATIENCE)

    def send(self, body, path="/predict"):
        """Returns the connection, without waiting for the reply. It is to be closed, as urllib asks."""
        connection, body = self.connection(), json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, body, {"Connection": "close"})
        return connection

    def ask(self, body, path="/predict"):
        return reply(self.send(body, path))

    def metrics(self):
        """Each sample under its name and the values of its labels, joined by spaces."""
        with closing(self.send(None, "/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}

    def wait_for(self, metric, value):
        deadline = time.monotonic() + PATIENCE
        while self.metrics().get(metric) != value:
            assert time.monotonic() < deadline, f"{metric} never came to {value}"
            time.sleep(0.01)


def reply(connection):
    """The status, and the body as data."""
    with closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read())
