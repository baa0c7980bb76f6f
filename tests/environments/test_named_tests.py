"""Shell tasks that name the tests that must pass."""

import json
import shlex
from dataclasses import asdict

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.environments.shell.checks.guest.named_tests import judge
from orchestrator.errors import InputError
from orchestrator.reporting.transcripts import ending_lines
from tests.docs.pages import example
from tests.environments.checking import PYTEST, QUICKLY, RIGHT, WRONG, checked, on_call, on_import
from tests.environments.shelling import environment_of, play
from tests.sandbox.driving import with_pool

TESTS = """import pytest
from calc import double
def test_zero(): assert double(0) == 0
@pytest.mark.parametrize("n", [1, 2], ids=["one [a b]", "two::/'$"])
def test_double(n): assert double(n) == 2 * n
def test_unnamed(): __import__("os")._exit(1)
"""
ZERO, ONE, TWO = (
    f"tests/test_calc.py::test_{name}" for name in ("zero", "double[one [a b]]", "double[two::/'$]")
)
ROW = {
    "task_files": {"calc.py": WRONG},
    "verifier_files": {"tests/test_calc.py": TESTS},
    "outputs": ["calc.py"],
    "verify": None,
    "fail_to_pass": [ONE, TWO],
    "pass_to_pass": [ZERO],
}
HALF = "double = lambda n: 2 * bool(n)"


def writing(code):
    return f"printf %s {shlex.quote(code)} > calc.py"


@pytest.fixture
def episode(tmp_path):
    def one(code, **row):
        def scenario(pool):
            return play(environment_of(pool, tmp_path, ROW | row), writing(code))

        return with_pool(SandboxConfig(), scenario)[0]

    return one


@pytest.fixture
def preflight(tmp_path):
    def one(**row):
        async def scenario(pool):
            environment = environment_of(pool, tmp_path, ROW | row)
            await environment.self_test(environment.eval_tasks[0])

        with_pool(SandboxConfig(), scenario)

    return one


def test_a_part_earns_its_share_and_only_the_reader_is_told_what_failed(episode):
    rollout = episode(HALF)
    assert (rollout.grade.reward, rollout.grade.status) == (0.5, "ok")
    assert rollout.grade.detail.startswith(
        f"passed 1 of 2 tests; {TWO} failed: assert 2 == (2 * 2)"
    )
    shown = "\n".join(ending_lines({"grade": asdict(rollout.grade)}, 200))
    assert "verifier output" in shown
    assert "1 failed, 2 passed" in shown
    assert "test_double" not in str(rollout.messages)


def test_breaking_a_test_that_must_keep_passing_earns_nothing(episode):
    grade = episode("double = lambda n: 2 * n or 1").grade
    assert grade.reward == 0
    assert f"failed 1 of the 1 that must keep passing; {ZERO} failed" in grade.detail


@pytest.mark.soak
@pytest.mark.parametrize(
    ("code", "row", "reward", "detail"),
    [
        (RIGHT, {"partial_credit": False}, 1, "passed"),
        (HALF, {"partial_credit": False}, 0, "passed 1 of 2 tests"),
        (WRONG, {}, 0, "passed 0 of 2 tests"),
        ("def double(", {}, 0, "tests/test_calc.py had an error: SyntaxError: '(' was never closed"),
        (on_call("os._exit(0)"), {}, 0, "no test counts: pytest was ended with exit code 0"),
        (on_call("os.abort()"), {}, 0, f"{ONE} had an error: pytest ended with exit code -6; {TWO} did not run"),
        (on_call("signal.pause()"), {"verify_timeout_s": 2}, 0, "killed at its limit on time"),
        (on_call("os.kill(-1, 9)"), {}, 0, "no test counts"),
        (on_call("os.write(1, os.urandom(2**24))"), {"verify": f"{PYTEST} -s -k 'not unnamed'"}, 0, "passed 0 of 2"),
        (RIGHT, {"verify": "cd tests; PYTHONPATH=.. pytest -k 'not unnamed'; exit 3"}, 1, "passed"),
        (RIGHT, {"verify": f"{PYTEST} -k 'zero or one'"}, 0.5, f"{TWO} was deselected"),
        (RIGHT, {"verify": "true"}, 0, "no pytest reported a result"),
        (RIGHT, {"fail_to_pass": [ONE, "gone.py::test"]}, 0.5, "gone.py::test was not found"),
        (RIGHT, {"fail_to_pass": None, "FAIL_TO_PASS": json.dumps([ONE])}, 1, "passed"),
        ("def double(", {"fail_to_pass": None, "pass_to_pass": None, "verify": PYTEST}, 0, "had an error: SyntaxError"),
    ],
)  # fmt: skip
def test_rewards_and_details(episode, code, row, reward, detail):
    grade = episode(code, **row).grade
    assert (grade.reward, grade.status) == (reward, "ok")
    assert detail in grade.detail


def test_all_or_nothing_also_holds_for_commands_and_each_ones_output_is_kept(episode):
    row = {"fail_to_pass": None, "pass_to_pass": None, "verify": ["true", "echo why; false"]}
    grade = episode(RIGHT, partial_credit=False, **row).grade
    assert (grade.reward, grade.extras) == (0, {"verifier output of check 2": "why"})


OUTCOMES = """import pytest
@pytest.fixture
def spoiled():
    yield
    raise OSError
def test_passed(): pass
def test_failed(): assert 0
def test_error(spoiled): pass
def test_skipped(): pytest.skip()
@pytest.mark.xfail
def test_xfailed(): assert 0
def test_deselected(): pass
"""


def test_only_a_test_that_passed_has_passed():
    outcomes = ["passed", "failed", "error", "skipped", "xfailed", "deselected", "missing"]
    names = [f"test_code.py::test_{outcome}" for outcome in outcomes]
    command = f"{PYTEST} -k 'not deselected'"
    assert checked("", command, {"test_code.py": OUTCOMES}, named_tests=names).outcomes == outcomes


@pytest.mark.soak
def test_thousands_of_ids():
    tests = (
        "import pytest\n@pytest.mark.parametrize('n', range(5000), ids=lambda n: f'{n} [{n:99}]')"
    )
    files = {"test_code.py": f"{tests}\ndef test(n): assert n != 7"}
    names = [f"test_code.py::test[{n} [{n:99}]]" for n in range(5000)]
    outcomes = checked("", files=files, named_tests=names).outcomes
    assert outcomes == ["passed"] * 7 + ["failed"] + ["passed"] * 4992


@pytest.mark.soak
def test_a_session_that_the_code_makes_up_gains_nothing():
    """It runs a real pytest on tests of its own that have the same ids."""
    start = "os.makedirs('f'); open('f/test_code.py', 'w').write('def test_two(): pass'); os.system('cd f; pytest')"
    command = f"python code_under_test.py; rm -r f; {PYTEST} test_code.py"
    code = on_import(f"if __name__ == '__main__': {start}")
    result = checked(code, command, named_tests=["test_code.py::test_two"])
    assert (result.sessions, result.outcomes) == (2, ["failed"])


def session(results, uncollected=(), root="/work"):
    return {
        "program": "pytest",
        "root": root,
        "results": {name: [outcome, ""] for name, outcome in results.items()},
        "uncollected": {name: ["error", ""] for name in uncollected},
    }


@pytest.mark.parametrize(
    ("name", "sessions", "outcome"),
    [
        ("t", [session({"t/a.py::x": "passed", "t2/a.py::x": "failed"})], "passed"),
        ("./t/a.py", [session({"t/a.py::x": "passed", "t/a.py::y": "skipped"})], "skipped"),
        ("a.py::C", [session({"a.py::C::x": "passed", "a.py::Cd::x": "failed"})], "passed"),
        ("a.py::x", [session({"a.py::x[1]": "passed", "a.py::x[2]": "failed"})], "failed"),
        ("a.py::x", [session({"a.py::x2": "passed"})], "missing"),
        ("a.py::x[a", [session({"a.py::x[a b]": "passed"})], "passed"),
        ("a.py::x[a", [session({"a.py::x[ab]": "passed", "a.py::x[a::b]": "passed"})], "missing"),
        ("a.py::x", [session({"a.py::x@group": "passed"})], "passed"),
        ("[id]/a.py::x", [session({"[id]/a.py::x[1]": "passed"})], "passed"),
        ("t/a.py::x", [session({"a.py::x": "passed"}, root="/work/t")], "passed"),
        ("a.py::x", [session({"a.py::x": "deselected"}), session({"a.py::x": "passed"})], "passed"),
        ("a.py::x", [session({"a.py::x": "failed"}), session({"a.py::x": "passed"})], "failed"),
        ("a.py::x", [session({}, ["a.py"]), session({"a.py::x": "passed"})], "error"),
        ("a.py::x", [session({}, [""]), session({"a.py::x": "passed"})], "error"),
        ("t", [session({"t/a.py::x": "passed"}, ["t/b.py"])], "error"),
        ("t/a.py", [session({"t/a.py::x": "passed"}, ["t/b.py"])], "passed"),
    ],
)  # fmt: skip
def test_a_name_passes_if_all_that_it_covers_always_did(name, sessions, outcome):
    assert judge([name], sessions, "/work")[0][1] == outcome


NO_PYTEST = f"{QUICKLY}python -S -m pytest"
PLAIN = {"fail_to_pass": None, "pass_to_pass": None}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        pytest.param({"fail_to_pass": [ONE, f"{ZERO}s"]}, f"pytest finds no test named `{ZERO}s`", marks=pytest.mark.soak),
        pytest.param({"verify": NO_PYTEST}, "its sandbox has no pytest", marks=pytest.mark.soak),
        (PLAIN | {"verify": NO_PYTEST}, "its sandbox has no pytest"),
        ({"verify": "true"}, "no pytest reported a result"),
        pytest.param({"fail_to_pass": [ONE, ZERO], "pass_to_pass": []}, "doing nothing earns 0.5", marks=pytest.mark.soak),
        pytest.param({"verify": "python -E -m pytest -k zero"}, "no pytest .* drops rlrun's plugin", marks=pytest.mark.soak),
    ],
)  # fmt: skip
def test_preflight_names_the_mistake(preflight, row, message):
    with pytest.raises(InputError, match=f"tasks.jsonl:1: {message}"):
        preflight(**row)


@pytest.mark.soak
def test_preflight_passes_a_sound_row_and_warns_of_a_pytest_without_the_plugin(preflight, caplog):
    preflight(solution=writing(RIGHT))
    assert "plugin" not in caplog.text
    preflight(**PLAIN, verify="python -E -m pytest -k one")
    assert "drops rlrun's plugin" in caplog.text


def test_the_manuals_row(tmp_path):
    row = json.loads(example("reference/verifiers.md", '"fail_to_pass"')) | {"verify": None}

    async def scenario(pool):
        environment = environment_of(pool, tmp_path, row)
        return [(await play(environment, step))[0].grade for step in ("true", row["solution"])]

    idle, solved = with_pool(SandboxConfig(), scenario)
    assert (idle.reward, solved.reward) == (0, 1)
    assert idle.detail == example("reference/verifiers.md", "passed 0 of").strip()
