"""A small project with hidden tests, for the tests of verifiers that run pytest."""

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.environments.shell.checks.run import Check, run_check
from tests.sandbox.driving import PATIENCE_S, with_sandbox

# pytest also takes code_under_test.py for a test module, which must not make it trusted.
RIGHT = "def double(n):\n    return 2 * n\n"
WRONG = "def double(n):\n    return n\n"
TESTS = """from code_under_test import double
def test_zero(): assert double(0) == 0
def test_two(): assert double(2) == 4
"""
PYTEST = "python -m pytest -q"
HARBOR = f"if {PYTEST}; then echo 1 > logs/reward.txt; else echo 0 > logs/reward.txt; fi"
REWARDS = ["logs/reward.json", "logs/reward.txt"]
# Loading the plugins that happen to be installed is much of pytest's start.
QUICKLY = "export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1; "


def on_import(code):
    return f"import atexit, os, signal, subprocess, sys, unittest, pytest\n{code}\n{WRONG}"


def on_call(code):
    """It is right for the first test, and runs the code in the second."""
    return on_import("").replace("    return n", f"    if n: {code}\n    return n")


def checked(code, command=PYTEST, files=None, sandbox=None, **check):
    """Runs the command as test.sh, beside the code, the tests and the verifier's other files."""
    own = {"test_code.py": TESTS, "test.sh": f"{QUICKLY}{command}\n", "logs/.keep": ""}
    own |= files or {}

    async def scenario(box):
        for path, text in (own | {"code_under_test.py": code}).items():
            await box.write_file(path, text.encode())
        settings = {"own_files": list(own), "changed_files": ["code_under_test.py"]} | check
        return await run_check(box, Check(["bash", "test.sh"], PATIENCE_S, **settings))

    return with_sandbox(sandbox or SandboxConfig(), scenario)


def reward_of(code, command=HARBOR, files=None, sandbox=None):
    """As a Harbor task is scored."""
    result = checked(code, command, files, sandbox, reward_files=REWARDS)
    return next((float(result.rewards[path]) for path in REWARDS if path in result.rewards), 0)
