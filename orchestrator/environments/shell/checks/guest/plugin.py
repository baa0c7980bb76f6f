"""The pytest plugin, which sends each test's result to the monitor, and its like for unittest."""

import json
import os
import sys
from contextlib import suppress
from types import FunctionType

from orchestrator.environments.shell.checks.guest.authors import Authors, module_file
from orchestrator.environments.shell.checks.guest.monitor import Reporter, fork_from_monitor
from orchestrator.environments.shell.checks.guest.node_ids import enclosing, normal_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Iterator
    from typing import Any

    Wrapper = Generator[None, Any, None]

WATCHED = "RLRUN_WATCHED_TESTS"
"""Holds the pid of a running test runner. One that its tests start is theirs to judge."""
MAX_MESSAGE_CHARACTERS = 300
DECIDING_MODULES = (
    "pytest _pytest.main _pytest.outcomes _pytest.python _pytest.reports _pytest.runner "
    "_pytest.unittest unittest.case"
)
DECIDING_HOOKS = (
    "pytest_collection_modifyitems pytest_runtest_protocol pytest_runtest_call pytest_pyfunc_call "
    "pytest_runtest_makereport pytest_runtest_logreport pytest_sessionfinish"
)

_reporters: "list[Reporter]" = []


def _hook(**options: bool) -> "Callable[[Any], Any]":
    """As `pytest.hookimpl`, which does not exist yet when this runs."""

    def mark(function: "Any") -> "Any":
        function.pytest_impl = options
        return function

    return mark


class Plugin:
    def __init__(
        self, folder: str, settings: "dict[str, Any]", send: "Callable[..., None]"
    ) -> None:
        self._folder, self._send = folder, send
        self._authors = Authors(folder, settings)
        self._selected = set(map(normal_name, settings["selected_tests"]))
        for name in DECIDING_MODULES.split():  # the `pytest` script may not have imported them yet
            with suppress(ImportError):
                __import__(name)
        self._originals = dict(_deciding_functions())
        self._plugin_files: list[str] = []
        self._has_begun = self._is_interrupted = False

    @_hook(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: "Any") -> "Wrapper":
        self._send("root", str(getattr(config, "rootpath", None) or config.rootdir))
        self._trust_plugins(config)
        outcome = yield
        if outcome.excinfo:
            self.note_exit(outcome.excinfo[1])
        else:
            status = int(outcome.get_result() or 0)
            if not (status or self._has_begun or self._is_interrupted):  # as with --help
                self._send("excused")
            self._send("status", status)
        os.environ.pop(WATCHED, None)

    @_hook(tryfirst=True)
    def pytest_collection(self, session: "Any") -> None:
        """By now xdist has started its workers, so the tests can have their variables back."""
        self._trust_plugins(session.config)
        for name in ("PATH", "PYTHONPATH", "BASH_ENV"):
            parts = os.environ.get(name, "").split(":")
            kept = [part for part in parts if os.path.basename(self._folder) not in part]
            if not kept:
                del os.environ[name]
            elif kept != parts:
                os.environ[name] = ":".join(kept)

    @_hook(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: "Any") -> "Wrapper":
        path = _path(collector)
        if os.path.isfile(path) and "Doctest" not in type(collector).__name__:
            self._authors.trust_test_module(path)
        outcome = yield
        if not outcome.excinfo:
            report = outcome.get_result()
            raised = getattr(getattr(report, "call", None), "excinfo", None)
            self._refuse_skip(collector, report, raised)

    def pytest_collectreport(self, report: "Any") -> None:
        if not report.passed:
            outcome = "error" if report.failed else "skipped"
            self._send("uncollected", report.nodeid, outcome, _message(report))

    @_hook(trylast=True)
    def pytest_collection_modifyitems(self, items: "list[Any]") -> None:
        if self._selected:
            items[:] = [item for item in items if self._selected & set(enclosing(item.nodeid))]

    def pytest_deselected(self, items: "list[Any]") -> None:
        self._send("deselected", [item.nodeid for item in items])

    @_hook(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: "list[str]") -> None:
        self._send("collected", list(ids))

    @_hook(optionalhook=True)
    def pytest_testnodedown(self, node: "Any") -> None:
        for event in getattr(node, "workeroutput", {}).get("rlrun", ()):
            self._send(*event)

    @_hook(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: "Any") -> "Wrapper":
        self._has_begun, config = True, session.config
        if config.option.collectonly:
            self._send("excused")
        elif not config.pluginmanager.hasplugin("dsession"):
            self._send("collected", [item.nodeid for item in session.items])
        yield
        self._send("rewards", self._authors.named_reward_files(self._plugin_files))
        for name, function in self._replacements(config):
            file = function.__code__.co_filename
            if self._authors.is_under_test(file):
                self._send("fault", f"{os.path.basename(file)} patched {name}")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._send("running", nodeid)

    @_hook(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: "Any", call: "Any") -> "Wrapper":
        raised = call.excinfo
        outcome = yield
        if not outcome.excinfo:
            self._refuse_skip(item, outcome.get_result(), raised or call.excinfo)

    def pytest_runtest_logreport(self, report: "Any") -> None:
        outcome, is_subtest = report.outcome, hasattr(report, "context")
        if outcome == "failed":
            outcome = "failed" if report.when == "call" else "error"
            self._send("result", report.nodeid, outcome, _message(report))
        elif outcome == "skipped" and not is_subtest:
            outcome = "xfailed" if hasattr(report, "wasxfail") else "skipped"
            self._send("result", report.nodeid, outcome, _message(report))
        elif outcome == "passed" and report.when == "call" and not is_subtest:
            self._send("result", report.nodeid, outcome, "")
        if report.when not in ("setup", "call"):  # its teardown, or the crash of its worker
            self._send("finished", report.nodeid)

    def pytest_keyboard_interrupt(self, excinfo: "Any") -> None:
        self._is_interrupted = True
        self.note_exit(excinfo.value)

    def note_exit(self, error: BaseException) -> None:
        """An exit with 0 is fine only if the tests' own authors asked for it."""
        is_exit = isinstance(error, SystemExit) and not error.code
        if is_exit or getattr(error, "returncode", None) == 0:
            file = self._authors.raiser(error)
            if file:
                self._send("fault", f"{os.path.basename(file)} ended pytest early")
            else:
                self._send("excused")

    def _refuse_skip(self, node: "Any", report: "Any", excinfo: "Any") -> None:
        """Makes a failure of a skip or an xfail that the code under test raised."""
        if report.skipped and excinfo:
            kinds = {kind.__name__ for kind in type(excinfo.value).__mro__}
            is_request = kinds & {"Skipped", "XFailed", "SkipTest"}
            file = self._authors.raiser(excinfo.value) if is_request else ""
            if file and os.path.realpath(file) != os.path.realpath(_path(node)):
                report.outcome = "failed"
                report.longrepr = _raised_by(file, excinfo.typename)
                vars(report).pop("wasxfail", None)

    def _trust_plugins(self, config: "Any") -> None:
        """The plugins that pytest was told to load may be what the repository is about."""
        for plugin in config.pluginmanager.get_plugins():
            name = type(plugin).__module__ if not module_file(plugin) else plugin.__name__
            file = module_file(plugin) or module_file(sys.modules.get(name))
            package = module_file(sys.modules.get(name.partition(".")[0]))
            if file and file not in self._plugin_files:
                self._plugin_files.append(file)
                self._authors.trust(file)
                if package.endswith("/__init__.py") and not file.endswith("/conftest.py"):
                    self._authors.trust(os.path.dirname(package))

    def _replacements(self, config: "Any") -> "Iterator[tuple[str, FunctionType]]":
        for name, function in _deciding_functions():
            if self._originals.get(name, function) is not function:
                yield name, function
        for name in DECIDING_HOOKS.split():
            for hook in getattr(getattr(config.hook, name), "get_hookimpls", list)():
                if hasattr(hook.function, "__code__"):
                    yield name, hook.function


def _deciding_functions() -> "Iterator[tuple[str, FunctionType]]":
    """The functions and methods that run a test or say how it went."""
    for module in filter(None, map(sys.modules.get, DECIDING_MODULES.split())):
        for name, value in list(vars(module).items()):
            members = vars(value).items() if isinstance(value, type) else [("", value)]
            for member, function in list(members):
                if type(function) in (classmethod, staticmethod):
                    function = function.__func__
                if type(function) is FunctionType:
                    yield f"{module.__name__}.{name}.{member}".rstrip("."), function


def _path(node: "Any") -> str:
    return str(getattr(node, "path", None) or node.fspath)


def _raised_by(file: str, error: str) -> str:
    return f"the code under test, in {os.path.basename(file)}, raised {error}"


def _message(report: "Any") -> str:
    if isinstance(report.longrepr, (tuple, list)):  # the place and the reason of a skip
        text = str(report.longrepr[-1])
    else:
        lines = str(report.longrepr).strip().splitlines()
        errors = [line[1:] for line in lines if line.startswith("E ")] or lines
        crash = getattr(report.longrepr, "reprcrash", None)
        text = getattr(crash, "message", "") or "".join(errors[-1:])
    return " ".join(text[: 4 * MAX_MESSAGE_CHARACTERS].split())[:MAX_MESSAGE_CHARACTERS]


def _settings(folder: str) -> "dict[str, Any]":
    with open(os.path.join(folder, "settings"), encoding="ascii") as file:
        settings: dict[str, Any] = json.load(file)
    return settings


def _reporter(folder: str, settings: "dict[str, Any]") -> "Reporter | None":
    if not _reporters:
        _reporters.extend(filter(None, [fork_from_monitor(folder, settings)]))
    return _reporters[0] if _reporters else None


def watch_pytest(module: "Any", folder: str) -> None:
    """Adds the plugin to each session. It forks now, while pytest is imported, since a script has
    seldom started a thread or a process by then."""
    if os.environ.get(WATCHED, str(os.getppid())) != str(os.getppid()):
        return
    settings, prepare = _settings(folder), module._prepareconfig
    is_child = WATCHED in os.environ
    reporter = None if is_child else _reporter(folder, settings)
    worker_events: list[tuple[object, ...]] = []

    def tell_controller(*event: object) -> None:
        if event[0] in ("deselected", "rewards", "fault"):
            worker_events.append(event)

    class Worker(Plugin):
        def pytest_sessionstart(self, session: "Any") -> None:
            getattr(session.config, "workeroutput", {})["rlrun"] = worker_events

    def watched(args: "Any" = None, plugins: "Any" = None, *rest: "Any", **more: "Any") -> "Any":
        plugin: Plugin
        if is_child and sys._getframe(1).f_globals.get("__name__") == "__channelexec__":
            plugin = Worker(folder, settings, tell_controller)
        elif reporter and WATCHED not in os.environ:
            program = "".join(sys.argv[:1])
            is_main = os.path.basename(program) in ("pytest", "py.test")
            reporter.start("pytest", is_main or program.endswith("/pytest/__main__.py"))
            os.environ[WATCHED] = str(os.getpid())
            plugin = Plugin(folder, settings, reporter.send)
        else:
            return prepare(args, plugins, *rest, **more)
        try:
            return prepare(args, [*(plugins or ()), plugin], *rest, **more)
        except BaseException as error:
            os.environ.pop(WATCHED, None)
            plugin.note_exit(error)
            if reporter and isinstance(error, Exception):  # such as a conftest.py that fails
                cause = error.__cause__ or error.__context__ or error
                message = f"{type(cause).__name__}: {cause}"[:MAX_MESSAGE_CHARACTERS]
                reporter.send("uncollected", "", "error", message)
                reporter.send("status", 4)
            raise

    module._prepareconfig = watched


def watch_unittest(program: "Any", run: "Callable[[], None]", folder: str) -> None:
    """Runs `unittest.main`, and reports whether it finished and which tests failed."""
    settings = _settings(folder)
    reporter = None if WATCHED in os.environ else _reporter(folder, settings)
    if not reporter:
        return run()
    import unittest

    authors, send = Authors(folder, settings), reporter.send
    load, skippers = unittest.TestLoader.loadTestsFromTestCase, []
    authors.trust(module_file(sys.modules["__main__"]) or folder)

    def loading(loader: "Any", case: type) -> "Any":
        authors.trust(module_file(sys.modules.get(case.__module__)) or folder)
        return load(loader, case)

    def skipping(error: BaseException, *arguments: object) -> None:
        frame: Any = sys._getframe(1)
        files = []
        while frame:
            files.append(frame.f_code.co_filename)
            frame = frame.f_back
        skippers.append(files)
        Exception.__init__(error, *arguments)

    unittest.TestLoader.loadTestsFromTestCase = loading  # type: ignore[method-assign,assignment]
    unittest.SkipTest.__init__ = skipping  # type: ignore[method-assign]
    reporter.start("unittest", "".join(sys.argv[:1]).endswith(" -m unittest"))
    os.environ[WATCHED] = str(os.getpid())
    try:
        run()
    except SystemExit as stop:
        if not hasattr(program, "result") and not stop.code and not authors.raiser(stop):
            send("excused")  # as with --help
        raise
    finally:
        os.environ.pop(WATCHED, None)
        if hasattr(program, "result"):
            result = program.result
            for outcome, cases in (("failed", result.failures), ("error", result.errors)):
                for case, text in cases:
                    lines = [line for line in text.splitlines() if line[:1].strip()]
                    cause = next((line for line in lines if "Error: " in line), "".join(lines[-1:]))
                    send("result", case.id(), outcome, cause[:MAX_MESSAGE_CHARACTERS])
            for file in filter(None, map(authors.innermost, skippers if result.skipped else ())):
                send("fault", _raised_by(file, "SkipTest"))
            send("collected", [])
            send("rewards", authors.named_reward_files(()))
            send("status", int(not result.wasSuccessful()))
