"""Turns a process that the supervisor has forked into a command."""

import _signal  # type: ignore[import-not-found]
import atexit
import builtins
import marshal
import os
import sys
from types import CodeType, ModuleType

from orchestrator.sandbox.local.guest import kernel

TYPE_CHECKING = False  # these modules would make every fork dearer
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_defined: list[ModuleType] = []

DESCRIPTORS_END = 1024
"""No descriptor of the supervisor is as high as this."""


def become_command(
    is_warm: bool, start_python: "Callable[[], None]", request: int, *streams: int
) -> None:
    """Never returns. Python code runs in this process, which is already warm."""
    words, compiled, defined = _load(request)
    for target, descriptor in enumerate(streams):
        os.dup2(descriptor, target)
    os.closerange(3, DESCRIPTORS_END)
    os.setsid()  # or signalling its own group would reach the other sandboxes
    kernel.set_inspectable(True)
    match words:
        case ["python", "-c", source, *arguments] if is_warm or compiled:
            start_python()
            _interpret(compiled or source, ["-c", *arguments], "", defined)
        case ["python", file, *_] if is_warm and not file.startswith("-") and os.path.isfile(file):
            with open(file, "rb") as script:
                source = script.read()
            start_python()
            _interpret(source, words[1:], os.path.dirname(os.path.abspath(file)))
        case ["python", *arguments]:
            _execute([sys.executable, *arguments])
    _execute(words)


def define(request: int) -> None:
    """Called in the server. Runs the definitions of one of rlrun's own programs."""
    main = ModuleType("__main__")
    exec(_load(request), vars(main))
    _defined.append(main)


def _load(request: int) -> "Any":
    return marshal.loads(os.pread(request, os.lseek(request, 0, os.SEEK_END), 0))


def _execute(words: list[str]) -> None:
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # which Python ignores
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execvp(words[0], words)
    except (OSError, ValueError) as error:
        os.write(2, os.fsencode(f"{words[0]}: {error}\n"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _interpret(
    source: str | bytes | list[CodeType], argv: list[str], folder: str, defined: int | None = None
) -> None:
    """Runs the source as the `python` command would, including its exit. `defined` is the number
    of its definitions, if the server has already run them."""
    main = sys.modules["__main__"] = (
        ModuleType("__main__") if defined is None else _defined[defined]
    )
    vars(main).update({"__builtins__": builtins} | ({"__file__": argv[0]} if folder else {}))
    sys.argv, sys.path[0] = argv, folder
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    if numpy_random := sys.modules.get("numpy.random"):  # `random` reseeds by itself
        numpy_random.seed()
    code = 0
    try:
        if not isinstance(source, list):
            source = [compile(source, argv[0] if folder else "<string>", "exec")]
        for part in source:
            exec(part, vars(main))
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        own = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(own), own)
        code = 1
    try:
        if threading := sys.modules.get("threading"):
            threading._shutdown()
        atexit._run_exitfuncs()
        _flush_streams()  # now, since a stream that the code has replaced may need its globals
        vars(main).clear()  # closes, and so flushes, the files that it left open
        _flush_streams()
    finally:
        os._exit(code & 0xFF)


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        if stream and not getattr(stream, "closed", False):
            try:
                stream.flush()
            except Exception:  # Python too goes on to the other streams
                continue
