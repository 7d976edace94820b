"""A server in a process of its own, and an HTTP client that costs the cores which it shares with that very little."""

import asyncio
import contextlib
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HOST = "127.0.0.1"
STARTUP_SECONDS = 300


class Server(NamedTuple):
    port: int
    pid: int
    log: Path


@contextlib.contextmanager
def serving(*arguments):
    """Run `tensorglass serve` on a free port of the loopback interface. It must then end well on SIGTERM."""
    command = [sys.executable, "-m", "tensorglass", "serve", *map(str, arguments), "--host", HOST, "--port", "0"]
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        process = subprocess.Popen(command, stderr=file)
        try:
            deadline = time.monotonic() + STARTUP_SECONDS
            while not (found := re.search(rf"http://{HOST}:(\d+)", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield Server(int(found[1]), process.pid, log)
            process.send_signal(signal.SIGTERM)
            if status := process.wait(60):
                raise RuntimeError(f"The server ended with the status {status}.")
        finally:
            process.kill()
            process.wait()


class Reply(NamedTuple):
    """A response whose body is parsed only when it is asked for, which is after the clock has stopped."""

    status: int
    body: bytes

    def json(self):
        return json.loads(self.body)

    def events(self):
        """List a stream's events. Each chunk holds whole ones, so the chunks' sizes can be passed over."""
        return [json.loads(line[6:]) for line in self.body.split(b"\n") if line.startswith(b"data: {")]

    def text(self):
        """Give the text of a streamed completion."""
        return "".join(choice["text"] for event in self.events() for choice in event["choices"])


class Connection(asyncio.Protocol):
    """One connection, which is kept alive. For each piece of a response it only checks whether that was the last."""

    @classmethod
    async def open(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, HOST, port))[1]

    def connection_made(self, transport):
        self._transport = transport
        self._reply = None

    def request(self, path, body=None):
        """Send a GET, or a POST of JSON or of bytes, and give the future of its `Reply`."""
        data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(data)}"
        self._received = bytearray()
        self._body_start = None
        self._reply = asyncio.get_running_loop().create_future()
        self._transport.write(f"{head}\r\nContent-Type: application/json\r\n\r\n".encode() + data)
        return self._reply

    def data_received(self, data):
        received = self._received
        received += data
        if self._body_start is None:
            if (head_end := received.find(b"\r\n\r\n")) < 0:
                return
            self._body_start = head_end + 4
            length = re.search(rb"content-length: (\d+)", received[:head_end])
            self._end = length and self._body_start + int(length[1])
        is_whole = len(received) >= self._end if self._end else received.endswith(b"\r\n0\r\n\r\n")
        if is_whole and not self._reply.done():
            self._reply.set_result(Reply(int(received[9:12]), bytes(received[self._body_start :])))

    def connection_lost(self, error):
        if self._reply and not self._reply.done():
            self._reply.set_exception(ConnectionError("The server hung up before it had answered."))

    def close(self):
        if self._reply:
            self._reply.cancel()
        self._transport.close()


async def ask(port, path, body=None):
    """Make one request on a connection of its own. To cancel this is to disconnect."""
    with contextlib.closing(await Connection.open(port)) as connection:
        return await connection.request(path, body)


async def ask_all(port, path, bodies, clients):
    """Have `clients` connections work through the bodies. Give the replies in order, and the seconds that they took."""
    connections = [await Connection.open(port) for _ in range(clients)]
    waiting = iter(enumerate(bodies))
    replies = [None] * len(bodies)

    async def client(connection):
        with contextlib.closing(connection):
            for number, body in waiting:
                replies[number] = await connection.request(path, body)

    start = time.perf_counter()
    await asyncio.gather(*map(client, connections))
    seconds = time.perf_counter() - start
    if failed := [reply for reply in replies if reply.status != 200]:
        raise RuntimeError(f"The server answered {failed[0]}.")
    return replies, seconds
