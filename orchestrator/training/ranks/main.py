"""The main program of a rank. It listens before importing torch, and exits with its connection."""

import ctypes
import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import nullcontext, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from queue import SimpleQueue
from typing import Any, NoReturn

from orchestrator.heartbeat import PULSE_S, beat_count
from orchestrator.plugins import frozen_plugins
from orchestrator.runtime.hardware import gc_paused
from orchestrator.runtime.output import filter_python_output
from orchestrator.runtime.signals import STOP_SIGNALS
from orchestrator.training.ranks.messages import (
    KEY_VARIABLE,
    LENGTH,
    STARTUP_MESSAGE,
    Heartbeat,
    LogLine,
    Raised,
    Returned,
    decode_call,
    encode_message,
)

PR_SET_PDEATHSIG = 1
DRIVER_DEADLINE_S = 600.0


class DriverConnection(logging.Handler):
    """Receives the driver's calls, and sends it answers, heartbeats and log lines."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._socket = connection
        self._sending = threading.Lock()
        self.is_waiting = False
        self.calls: SimpleQueue[bytes] = SimpleQueue()
        for work in (self._listen, self._send_heartbeats):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: object) -> None:
        data = encode_message(message)
        with self._sending, suppress(OSError):  # the listening thread then ends the process
            self._socket.sendall(data)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(LogLine(record.levelno, record.getMessage()))

    def _listen(self) -> NoReturn:
        try:
            incoming = self._socket.makefile("rb")
            while header := incoming.read(LENGTH.size):
                self.calls.put(incoming.read(*LENGTH.unpack(header)))
        finally:
            if self.is_waiting:
                print("the driver has left during a call")
                faulthandler.dump_traceback()
            os._exit(0)  # the main thread may be waiting for the other ranks

    def _send_heartbeats(self) -> NoReturn:
        heard = 0
        while True:
            self.send(Heartbeat(has_progressed=heard != (heard := beat_count())))
            time.sleep(PULSE_S)


def main(logs: str, address: str, *ports: str) -> NoReturn:
    rank, key = os.environ["RANK"], os.environ.pop(KEY_VARIABLE).encode()
    _redirect_output(f"{logs}-{rank}.log")
    if sys.platform == "linux":  # torchrun starts a rank in a new session, which signals miss
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    driver = DriverConnection(
        accept_driver(address, int(ports[int(os.environ["LOCAL_RANK"])]), key)
    )
    for number in STOP_SIGNALS:  # a scheduler signals every process, and the driver has yet to save
        signal.signal(number, signal.SIG_IGN)
    package = logging.getLogger("orchestrator")
    package.setLevel(logging.INFO)
    package.addHandler(logging.StreamHandler())
    if rank == "0":  # all ranks log the same lines
        package.addHandler(driver)
    with frozen_plugins():
        _serve(driver, returns_results=rank == "0")


def _redirect_output(log: str) -> None:
    """Gives the rank its own log, apart from those of torchrun and the other ranks."""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)
    faulthandler.enable()
    filter_python_output()
    print(STARTUP_MESSAGE, os.getpid())


def accept_driver(address: str, port: int, key: bytes) -> socket.socket:
    """Accepts the first client that knows the key, and then stops listening."""
    accepted: SimpleQueue[socket.socket] = SimpleQueue()

    def authenticate(client: socket.socket) -> None:
        with (
            suppress(AuthenticationError, AssertionError, EOFError, OSError),
            client,
            Connection(os.dup(client.fileno())) as connection,
        ):
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            accepted.put(client.dup())

    deadline = time.monotonic() + DRIVER_DEADLINE_S
    with socket.create_server((address, port)) as listener:
        listener.settimeout(PULSE_S / 10)
        while accepted.empty():
            if time.monotonic() > deadline:
                sys.exit(f"the driver has not connected in {DRIVER_DEADLINE_S:g} s")
            with suppress(TimeoutError):  # a thread each, so that a silent client blocks no other
                threading.Thread(
                    target=authenticate, args=listener.accept()[:1], daemon=True
                ).start()
    return accepted.get()


def _serve(driver: DriverConnection, returns_results: bool) -> NoReturn:
    state: list[Any] = []
    while True:
        data = driver.calls.get()
        driver.is_waiting = True
        try:
            with nullcontext() if state else gc_paused():  # the first call imports torch
                function, arguments, keywords = decode_call(data)
            print(time.strftime("%X"), getattr(function, "__qualname__", "a call"))
            result = function(*state, *arguments, **keywords)
            if not state:
                state, result = [result], None
            answer: Returned | Raised = Returned(result if returns_results else None)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            answer = Raised.of(error)
        driver.is_waiting = False
        driver.send(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
