"""Servers on the loopback interface, and clients for them."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import openai

from tensorglass.server import ServerLimits, create_app, running

HOST = "127.0.0.1"
PATIENCE_SECONDS = 60


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Endpoint:
    """A running server. Its own requests go through `http.client`, which sends whatever it is given."""

    def __init__(self, port):
        self.port = port

    def openai(self, key="none"):
        # No proxy from the environment may come between.
        transport = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://{HOST}:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE_SECONDS, http_client=transport)

    def begin(self, path, body=None, headers=None):
        """Send a GET, or a POST of JSON or of bytes, and give the open connection."""
        connection = http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_SECONDS)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        return finish(self.begin(path, body, headers))

    def metric(self, name, **labels):
        """Add up the samples of a metric that have these labels."""
        samples = re.findall(rf"^tensorglass_{name}(\{{.*\}})? (\S+)$", self.ask("/metrics").body.decode(), re.M)
        return sum(float(value) for own, value in samples if all(f'{k}="{v}"' in own for k, v in labels.items()))


def finish(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def serving(models, api_key=None, glass_box=False, **limits):
    """Run a server on a thread of this process."""
    app = create_app(models, api_key=api_key, glass_box=glass_box, limits=ServerLimits(**limits))
    server = running.make_server(app, drain_seconds=5)
    with running.bind(HOST, 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield Endpoint(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join(PATIENCE_SECONDS)


@contextlib.contextmanager
def serve_command(log, *arguments, absent=(), **options):
    """Run `tensorglass serve` in a process that can't import the packages in `absent`."""
    code = (
        f"import sys; sys.modules |= dict.fromkeys({absent}); from tensorglass.cli.main import main; sys.exit(main())"
    )
    with open(log, "w") as file:
        command = [sys.executable, "-c", code, "serve", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(command, stderr=file, **options)
    try:
        address = re.compile(rf"http://{HOST}:(\d+)")
        wait_until(lambda: address.search(log.read_text()) or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        yield process, Endpoint(int(address.search(log.read_text())[1]))
    finally:
        process.kill()
        process.wait()


class Valve:
    """Holds up each call of an object's method while it is shut, so that a test decides what shares a batch."""

    def __init__(self, monkeypatch, owner, name):
        self.calls = 0
        self._turns = threading.Semaphore(0)
        self._is_open = False
        method = getattr(owner, name)

        def held(*args, **kwargs):
            self.calls += 1
            assert self._is_open or self._turns.acquire(timeout=PATIENCE_SECONDS)
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, held)

    def let_through(self, count):
        self._turns.release(count)

    def open(self):
        self._is_open = True
        self._turns.release(100)
