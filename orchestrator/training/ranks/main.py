"""A rank's process. It listens before it imports torch, and lives as long as its connection."""

import ctypes
import faulthandler
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from queue import SimpleQueue
from typing import Any, NoReturn

from orchestrator.heartbeat import PULSE_S, beat_count
from orchestrator.runtime.guard import STOP_SIGNALS
from orchestrator.runtime.output import filter_python_output
from orchestrator.training.ranks.messages import (
    KEY_VARIABLE,
    LENGTH,
    STARTUP_MESSAGE,
    Heartbeat,
    LogLine,
    Raised,
    Returned,
    encode_message,
)

PR_SET_PDEATHSIG = 1
DRIVER_DEADLINE_S = 600.0


class DriverConnection(logging.Handler):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._socket = connection
        self._sending = threading.Lock()
        self.is_waiting = False
        self.calls: SimpleQueue[bytes] = SimpleQueue()
        for work in (self._listen, self._pulse):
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

    def _pulse(self) -> NoReturn:
        heard = 0
        while True:
            self.send(Heartbeat(has_progressed=heard != (heard := beat_count())))
            time.sleep(PULSE_S)


def main(logs: str, address: str, *ports: str) -> NoReturn:
    rank, key = os.environ["RANK"], os.environ.pop(KEY_VARIABLE).encode()
    _print_to(f"{logs}-{rank}.log")
    if sys.platform == "linux":  # torchrun gives it a session of its own, which no stop reaches
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    driver = DriverConnection(_accept(address, int(ports[int(os.environ["LOCAL_RANK"])]), key))
    for number in STOP_SIGNALS:  # a scheduler signals every process, and the driver has yet to save
        signal.signal(number, signal.SIG_IGN)
    package = logging.getLogger("orchestrator")
    package.setLevel(logging.INFO)
    package.addHandler(logging.StreamHandler())
    if rank == "0":  # they all say the same
        package.addHandler(driver)
    _serve(driver, gives_results=rank == "0")


def _print_to(log: str) -> None:
    """Apart from torchrun's output, and from the other ranks'."""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)
    faulthandler.enable()
    filter_python_output()
    print(STARTUP_MESSAGE, os.getpid())


def _accept(address: str, port: int, key: bytes) -> socket.socket:
    """The first caller who knows the key. Nobody else can connect afterwards."""
    accepted: SimpleQueue[socket.socket] = SimpleQueue()

    def check(caller: socket.socket) -> None:
        with (
            suppress(AuthenticationError, AssertionError, EOFError, OSError),
            caller,
            Connection(os.dup(caller.fileno())) as connection,
        ):
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            accepted.put(caller.dup())

    deadline = time.monotonic() + DRIVER_DEADLINE_S
    with socket.create_server((address, port)) as listener:
        listener.settimeout(PULSE_S / 10)
        while accepted.empty():
            if time.monotonic() > deadline:
                sys.exit(f"the driver has not connected in {DRIVER_DEADLINE_S:g} s")
            with suppress(TimeoutError):  # in a thread, so that a silent caller holds nobody up
                threading.Thread(target=check, args=listener.accept()[:1], daemon=True).start()
    return accepted.get()


def _serve(driver: DriverConnection, gives_results: bool) -> NoReturn:
    resident: list[Any] = []
    while True:
        data = driver.calls.get()
        driver.is_waiting = True
        try:
            function, arguments, keywords = pickle.loads(data)
            print(time.strftime("%X"), getattr(function, "__qualname__", "a call"))
            result = function(*resident, *arguments, **keywords)
            if not resident:
                resident, result = [result], None
            answer: Returned | Raised = Returned(result if gives_results else None)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            answer = Raised.of(error)
        driver.is_waiting = False
        driver.send(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
