"""The `shell` environment, in real sandboxes."""

import asyncio
import marshal
import os
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import pytest
import tomli_w

from orchestrator.bundled import CONFIGS
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.records import ToolCall
from orchestrator.sandbox import pool as pool_module
from orchestrator.sandbox.base import SandboxError
from orchestrator.sandbox.local.backend import LocalBackend
from orchestrator.sandbox.local.fork_server import LocalSandbox
from orchestrator.sandbox.subprocess import SubprocessBackend
from orchestrator.validation.runner import load_config
from tests.environments.shelling import (
    ROW,
    SOLVE,
    THINK_FOREVER,
    Script,
    environment_of,
    play,
    results,
)
from tests.integrations.collimate.server import serving
from tests.project import write_lines
from tests.sandbox.driving import Sleeper, soon, with_pool
from tests.sandbox.image import containers_of, output

LOCAL = SandboxConfig(disk_mb=16)
# Each leaves no right answer behind.
VANDALISM = {
    "fills the disk": "for n in 1 2 3; do head -c 9000000 /dev/zero > $n; done",
    "forks without end": "while :; do sleep 9 & done",
    "kills everything": "kill -9 -1; kill -9 1",
    "removes its folder": 'rm -rf "$PWD"',
    "locks its folder": "echo 41 > out; chmod 0 out .",
    "links to the verifier's file": "ln -s expected out",
    "links to an endless file": "ln -s /dev/zero out",
    "leaves a FIFO": "python3 -c 'import os; os.mkfifo(\"out\")'",
    "leaves a folder": "mkdir out",
    "leaves a huge file": "head -c 12000000 /dev/zero > out",
    "forges the verifier's file": "echo 7 > out; echo 7 > expected",
}


@dataclass
class Census:
    open: int = 0
    most_open: int = 0
    running: int = 0
    most_running: int = 0
    fails: object = staticmethod(lambda command: False)


def subject_of(command, stdin):
    """A command's text, or the last of the files that it moves."""
    if b"write_steps" in stdin or b"read_pieces" in stdin:
        last = marshal.loads(stdin.partition(b"\n")[2])[-1][-1]
        return last[1] if b"write_steps" in stdin else last[0]
    return command[-1]


@pytest.fixture(autouse=True)
def census(monkeypatch):
    """Counts this test's `local` sandboxes, all of which must get closed."""
    counts = Census()
    open_one, close, execute = LocalBackend.open, LocalSandbox.close, LocalSandbox.exec

    async def opening(backend):
        sandbox = await open_one(backend)
        counts.open += 1
        counts.most_open = max(counts.most_open, counts.open)
        return sandbox

    async def closing(sandbox):
        await close(sandbox)
        counts.open -= 1

    async def executing(sandbox, command, timeout_s, stdin=b""):
        if counts.fails(subject_of(command, stdin)):
            raise SandboxError("exec", "the host is on fire")
        counts.running += 1
        counts.most_running = max(counts.most_running, counts.running)
        try:
            return await execute(sandbox, command, timeout_s, stdin)
        finally:
            counts.running -= 1

    monkeypatch.setattr(LocalBackend, "open", opening)
    monkeypatch.setattr(LocalSandbox, "close", closing)
    monkeypatch.setattr(LocalSandbox, "exec", executing)
    yield counts
    assert counts.open == 0


@pytest.fixture
def episode(tmp_path):
    def one(*steps, row=None, sandbox=LOCAL, clock_s=120, **settings):
        def scenario(pool):
            environment = environment_of(pool, tmp_path, row or {}, **settings)
            return play(environment, *steps, timeout_s=clock_s)

        return with_pool(sandbox, scenario)[0]

    return one


def self_test(folder, row, sandbox=LOCAL):
    async def scenario(pool):
        environment = environment_of(pool, folder, row)
        await environment.start()
        await environment.self_test(environment.eval_tasks[0])

    with_pool(sandbox, scenario)


def test_files_persist_and_the_outputs_are_graded(backend, episode):
    row = {"setup": "echo hello > made"}
    steps = "cat made; echo oops >&2; exit 3", "cat in/number > kept", "cat kept > out"
    rollout = episode(*steps, row=row, sandbox=backend)
    assert (rollout.grade.reward, rollout.stop_reason, len(rollout.turns)) == (1, "done", 4)
    assert results(rollout)[0] == {
        "stdout": "hello\n",
        "stderr": "oops\n",
        "exit_code": 3,
        "reason": "exited",
        "truncated": False,
    }


def test_unfinished_thinking_passes_no_check_and_what_commands_achieved_stays(episode):
    row = {"verify": [ROW["verify"], "grep -q 'may be 42'"]}
    assert episode(SOLVE, THINK_FOREVER, row=row).grade.reward == 0.5
    assert episode(THINK_FOREVER, row={"verify": "true"}).grade.reward == 0


def test_the_tool_takes_one_command(episode):
    rollout = episode()
    (tool,) = rollout.tools
    parameters = tool["function"]["parameters"]
    assert (tool["function"]["name"], parameters["required"]) == ("shell", ["command"])
    assert parameters["properties"] == {"command": {"type": "string"}}
    assert (rollout.grade.reward, len(rollout.turns)) == (0, 1)


def test_output_and_time_are_limited(episode):
    steps = "yes | head -c 99998; printf '\\377end'", "echo begun; sleep 99", "-x", SOLVE
    rollout = episode(*steps, row={"timeout_s": 0.5}, max_output_bytes=16)
    flood, sleep, dash, _ = results(rollout)
    assert (flood["stdout"], flood["truncated"]) == ("y\n" * 6 + "\ufffdend", True)
    assert (sleep["stdout"], sleep["reason"], sleep["exit_code"]) == ("begun\n", "time_limit", 137)
    assert (dash["exit_code"], rollout.grade.reward) == (127, 1)


def test_bad_calls_get_an_observation(episode):
    wrong = ({}, {"command": 1}, {"command": ["ls"]}, {"command": "ls", "cwd": "/"})
    steps = [*(ToolCall("shell", each) for each in wrong), ToolCall("bash", {"command": "ls"})]
    rollout = episode(*steps, "a\0b", "é" * 40_000, " ", "\ud800", SOLVE)
    assert [each[:7] for each in results(rollout)[:-1]] == ["Error: "] * 9
    assert rollout.grade.reward == 1


def test_each_side_sees_only_its_own_files(episode, tmp_path):
    (tmp_path / "hint").write_text("shared")
    (check := tmp_path / "check").write_text("#!/bin/sh\necho * >&2; exit 5")
    rollout = episode(
        "echo *; echo > out; echo > stray",
        row={"verify": "./check"},
        task_files=[str(tmp_path / "hint")],
        verifier_files=[str(check)],
    )
    assert results(rollout)[0]["stdout"] == "hint in\n"
    assert rollout.grade.detail == (
        "`./check` ended with exit code 5: check expected out; "
        "new files that `outputs` does not list: stray"
    )


def test_the_verifier_reads_the_conversation(episode):
    check = (
        "import json, sys; given = json.load(sys.stdin); assert given['completion'] == 'done'; "
        "assert 'otter' in given['messages'][2]['content']"
    )
    row = {"verifier_files": {"check.py": check}, "verify": "python3 check.py", "outputs": []}
    assert [episode(f"echo {word}", row=row).grade.reward for word in ("otter", "eel")] == [1, 0]


@pytest.mark.extras
def test_the_verifier_reads_a_prompts_image_as_a_data_url(episode, monkeypatch):
    from tests.pictures import url

    monkeypatch.setattr(Script, "sees_images", True)
    row = {"photo": url(7), "verify": f"grep -qF '{url(7)}'", "outputs": []}
    assert episode("true", row=row, images="photo").grade.reward == 1


def test_checks_share_the_reward_and_none_can_spoil_another(episode):
    row = {"verify": ["sh out", "grep 7 expected", "grep 42 expected", "sh out; sleep 99"]}
    grade = episode("echo 'echo 7 > expected; echo 1' > out", row=row, verify_timeout_s=0.5).grade
    assert (grade.reward, grade.detail[:16]) == (0.5, "passed 2 of 4; `")


def test_a_missing_output_is_the_verifiers_to_judge_and_a_link_is_not(episode):
    row = {"verify": "test ! -e out"}
    assert episode("true", row=row).grade.reward == 1
    assert episode("ln -s in/number out", row=row).grade.detail == "out: is not a regular file"


TREE = "mkdir -p pkg/sub pkg/dir.py .git; touch a.py pkg/b.py 'pkg/c d.py' pkg/e.txt pkg/.f.py pkg/sub/g.py .git/h '[a].py'"


def received(episode, command, outputs, **row):
    """The files that the verifier finds, other than its own, and what was left out."""
    check = "set -f; echo : $(find . -type f ! -name expected | cut -c3- | LC_ALL=C sort); exit 1"
    grade = episode(command, row={"outputs": outputs, "verify": check} | row).grade
    return grade.detail.partition("code 1: :")[2].partition("; new files")[0].strip()


def test_a_fix_in_a_file_that_a_pattern_names_is_graded(backend, episode):
    row = {
        "task_files": {"pkg/n.py": "41"},
        "outputs": ["pkg/*.py"],
        "verify": "test $(cat pkg/n.py) = 42",
    }
    rollouts = [episode(step, row=row, sandbox=backend) for step in ("echo 42 > pkg/n.py", "true")]
    assert [rollout.grade.reward for rollout in rollouts] == [1, 0]


@pytest.mark.parametrize(
    ("outputs", "found"),
    [
        (["pkg/*.py"], "pkg/b.py pkg/c d.py"),
        (["./**/?.py", "a.py"], "a.py pkg/b.py pkg/sub/g.py"),
        (["pkg"], "pkg/b.py pkg/c d.py pkg/e.txt pkg/sub/g.py"),
        (["pkg/**"], "pkg/b.py pkg/c d.py pkg/e.txt pkg/sub/g.py"),
        (["*/*/*", "*/[!b].*"], "pkg/e.txt pkg/sub/g.py"),
        ([".*/*"], ".git/h"),
        (["[a].py"], "[a].py a.py"),
        (["none/*", "$(touch made)*"], ""),
    ],
)
def test_patterns_match_regular_files_as_a_shell_does(episode, outputs, found):
    links = "ln -s b.py pkg/l.py; ln -s . pkg/loop; ln -s /usr pkg/usr"
    command = f"{TREE}; {links}; rm -r in"
    assert received(episode, command, outputs).partition("; left out")[0] == found


def test_a_pattern_brings_nothing_that_would_change_what_the_verifier_runs(episode):
    command = "rm -r in; mkdir -p t/help pkg __pycache__; touch json.py t/help/__init__.py t/conftest.py pkg/json.py __pycache__/a.pyc; echo 7 > expected"
    row = {
        "verifier_files": {"expected": "", "t/help.py": ""},
        "task_files": {"in/n": "", "queue.py": ""},
    }
    assert received(episode, command, ["**"], **row) == (
        "pkg/json.py queue.py t/help.py; left out of the outputs: "
        "expected, json.py, t/conftest.py, t/help/__init__.py"
    )


@pytest.mark.parametrize("outputs", [["*"], None])
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("touch $(seq 257)", "257 files have changed; the limit is 256"),
        (
            "for n in 1 2; do head -c 6000000 /dev/zero > $n; done",
            "the changes exceed `max_workspace_mb`: the files hold 12 MB, and the limit is 10 MB "
            "(the largest is 1)",
        ),
    ],
)
def test_changes_past_the_limits_are_the_replys_failure(
    episode, monkeypatch, outputs, command, cause
):
    monkeypatch.setattr("orchestrator.environments.shell.workspace.MAX_CHANGES", 256)
    grade = episode(command, row={"outputs": outputs, "verify": "true"}, max_workspace_mb=10).grade
    assert (grade.reward, grade.status, grade.detail) == (0, "failed", cause)


@pytest.mark.parametrize("command", VANDALISM.values(), ids=VANDALISM)
def test_wrecking_the_sandbox_earns_zero(episode, command):
    assert episode(command, "true", timeout_s=2).grade.reward == 0


@pytest.mark.parametrize("code", ["kill -9 -1", "sleep 99", "yes", "exec /nowhere"])
def test_code_that_wrecks_the_verifier_earns_zero(episode, code):
    row = {"verify": "sh out && test -e never", "verify_timeout_s": 0.3}
    assert episode(f"echo '{code}' > out", row=row).grade.reward == 0


def test_outputs_that_do_not_fit_beside_the_verifier_earn_zero(episode):
    row = {"verifier_files": {"large": "x" * 700_000}, "verify": "true"}
    grade = episode(
        "head -c 700000 /dev/zero > out", row=row, sandbox=SandboxConfig(disk_mb=1)
    ).grade
    assert (grade.reward, grade.detail[:22]) == (0, "the outputs do not fit")


def test_a_sandbox_that_dies_under_a_command_earns_zero(tmp_path):
    """As when the kernel, out of memory, picks its first process."""
    sleeper = Sleeper()

    async def scenario(pool):
        steps = SOLVE, f"exec {sleeper.command}", "true"
        playing = asyncio.create_task(play(environment_of(pool, tmp_path), *steps))
        await soon(sleeper.count)
        ours = psutil.Process(os.getpid()).children(recursive=True)
        next(p for p in ours if p.cmdline() == sleeper.command.split()).parent().kill()
        return await playing

    (rollout,) = with_pool(LOCAL, scenario)
    assert [each["exit_code"] for each in results(rollout)] == [0, 137, 137]
    assert rollout.grade.reward == 0


def test_sleeping_past_the_episodes_clock_earns_zero(episode):
    row = {"verify": "sleep 1.1; false"}
    assert episode("sleep 1.1", row=row, clock_s=1).grade.reward == 0


@pytest.mark.parametrize(
    ("command", "operation"),
    [("in/number", "prepare"), (SOLVE, "advance"), ("out", "grade"), (ROW["verify"], "grade")],
)
def test_a_failure_of_the_sandbox_is_no_reward(episode, census, command, operation):
    census.fails = command.__eq__
    rollout = episode(SOLVE)
    assert (rollout.grade.reward, rollout.failed_operation) == (None, operation)
    assert "on fire" in rollout.grade.detail
    assert "on fire" not in str(rollout.messages)


def test_outputs_that_bring_the_verifiers_sandbox_down_earn_zero(episode, census):
    commands = []

    def fails(command):
        commands.append(command)
        return commands[-2:] == ["out", ROW["verify"]]  # the output was written just before

    census.fails = fails
    grade = episode(SOLVE).grade
    assert (grade.reward, "brings its sandbox down" in grade.detail) == (0, True)


def test_a_verifier_whose_program_is_missing_is_refused(tmp_path):
    with pytest.raises(InputError, match="`verify` runs `difff`, which its sandbox does not have"):
        self_test(tmp_path, {"verify": "difff out expected"})
    self_test(tmp_path, {"verify": "./out"})


def test_the_verifier_is_tried_again(episode, census):
    failures = [True, True]
    census.fails = lambda command: command == ROW["verify"] and failures and failures.pop()
    assert (episode(SOLVE).grade.reward, failures) == (1, [])


def test_a_failed_or_slow_setup_is_no_reward(episode):
    grade = episode(row={"setup": "echo no disk >&2; false"}).grade
    assert (grade.reward, grade.detail) == (
        None,
        "prepare: `setup` ended with exit code 1: no disk",
    )
    rollout = episode(row={"setup": (sleeper := Sleeper()).command}, clock_s=0.5)
    assert (rollout.grade.reward, rollout.stop_reason, sleeper.count()) == (None, "timeout", 0)


@pytest.mark.parametrize(("capacity", "most_open"), [(None, 64), (8, 8)])
def test_64_episodes_in_waves_share_two_slots(tmp_path, census, capacity, most_open):
    def scenario(pool):
        environment = environment_of(pool, tmp_path, *[{}] * 8, capacity=capacity)
        return play(environment, "cat in/number > kept", "mv kept out", group_size=8)

    rollouts = with_pool(LOCAL, scenario, concurrency=2)
    assert [rollout.grade.reward for rollout in rollouts] == [1] * 64
    assert (census.most_open, census.most_running) == (most_open, 2)


def test_waiting_in_line_is_off_the_clock(tmp_path):
    async def scenario(pool):
        async with pool.fresh():
            playing = asyncio.create_task(play(environment_of(pool, tmp_path), SOLVE, timeout_s=1))
            await asyncio.sleep(1.1)
        return await playing

    assert with_pool(LOCAL, scenario, concurrency=1)[0].grade.reward == 1


@pytest.mark.parametrize("during", ["setup", "command", "verify"])
def test_no_sandbox_survives_a_cancellation(tmp_path, census, during):
    sleeper = Sleeper()

    async def scenario(pool):
        environment = environment_of(pool, tmp_path, {during: sleeper.command})
        step = sleeper.command if during == "command" else "true"
        playing = asyncio.create_task(play(environment, step, group_size=8))
        await soon(sleeper.count)
        while playing.cancel():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        assert (playing.cancelled(), census.open, sleeper.count()) == (True, 0, 0)

    with_pool(LOCAL, scenario, concurrency=2)


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"solution": "echo 41 > out"}, "`solution` fails .*exit code 1"),
        ({"solution": "cta in/number"}, "`solution` fails .it ended with exit code 127.*cta"),
        ({"solution": SOLVE, "verify": "true"}, "doing nothing passes"),
        ({"setup": "exit 4"}, "`setup` ended with exit code 4"),
        ({"verifier_files": {"large": "x" * 2**21}}, "large: .*raise sandbox.disk_mb"),
    ],
)
def test_preflight_tries_each_row(tmp_path, row, fault):
    with pytest.raises(InputError, match=f"tasks.jsonl:1: {fault}"):
        self_test(tmp_path, row, SandboxConfig(disk_mb=1))


def test_what_a_solution_prints_is_its_reply(tmp_path):
    self_test(tmp_path, {"solution": "cat in/number", "verify": 'grep \'"completion": "42"\''})


def test_without_a_solution_a_task_that_needs_nothing_gets_a_warning(tmp_path, caplog):
    self_test(tmp_path, {"verify": "true"})
    assert "tasks.jsonl:1: doing nothing passes" in caplog.text


def test_the_examples_solutions_earn_the_reward():
    (config,) = load_config(CONFIGS / "shell" / "config.toml").environment

    async def scenario(pool):
        environment = config.build(pool)
        for task in (*environment.train_tasks, *environment.eval_tasks):
            assert task.row["solution"]
            await environment.self_test(task)

    with_pool(LOCAL, scenario)


def test_a_run_trains_on_the_tokens_that_it_sampled(project, tmp_path, monkeypatch):
    from tests import tiny

    def split_calls(form, text, *_):
        """A random model writes no call, so every other reply is taken for one."""
        return text, [ToolCall("shell", {"command": SOLVE})] * (len(text) % 2)

    monkeypatch.setattr("orchestrator.rollout.tool_calls.parser.ToolParser.parse", split_calls)
    monkeypatch.setattr("orchestrator.validation.preflight.check_round_trip", lambda *_, **__: None)
    model = tiny.save(tmp_path / "long", max_position_embeddings=4096)
    rows = [
        ROW | {"solution": SOLVE, "task_files": {"in/number": "42", "n": str(n)}} for n in range(6)
    ]
    write_lines(project.folder / "train.jsonl", rows)
    settings = {
        "model": {"base": str(model)},
        "environment": {"kind": "shell", "train": "train.jsonl", "held_out": 2},
        "rollout": {"prompts_per_step": 2, "group_size": 6, "max_new_tokens": 9, "max_turns": 3},
        "training": {"steps": 1},
    }
    project.config.write_text(tomli_w.dumps(settings))
    rollouts = project.run().rollouts("train")
    assert {(len(r["turns"]) > 1, r["grade"]["reward"]) for r in rollouts} == {
        (False, 0),
        (True, 1),
    }
    tiny.assert_logprobs_reproduce(model, rollouts, 1.0)


@contextmanager
def marked(image, mark):
    """The same files under another name, and with the variable MARK."""
    name = f"{image}-{mark}"
    container = output("podman", "create", image, "true").strip()
    output("podman", "commit", "--quiet", "--change", f"ENV MARK={mark}", container, name)
    output("podman", "rm", container)
    try:
        yield name
    finally:
        output("podman", "rmi", "--force", name)


@pytest.mark.slow
def test_rows_name_their_own_images(tmp_path, image):
    sandbox = SandboxConfig(backend="container", runtime="podman", image=image, concurrency=2)
    with marked(image, "a") as a, marked(image, "b") as b:
        verify = 'test "$(cat out) $MARK" = "$(cat expected)"'
        images = {" ": {}, "a a": {"image": a}, "a b": {"image": a, "verifier_image": b}}
        rows = [
            own | {"verify": verify, "verifier_files": {"expected": marks}}
            for marks, own in images.items()
        ]
        rollouts = with_pool(
            sandbox, lambda pool: play(environment_of(pool, tmp_path, *rows), "echo $MARK > out")
        )
        assert [rollout.grade.reward for rollout in rollouts] == [1, 1, 1]
        assert containers_of(a) == containers_of(b) == containers_of(image) == []
    with pytest.raises(InputError, match=f"tasks.jsonl:1: podman has no image `{b}`"):
        self_test(tmp_path, {"verifier_image": b}, sandbox)


@pytest.mark.slow
def test_wrecking_a_container_earns_zero(episode, image):
    sandbox = SandboxConfig(backend="container", runtime="podman", image=image, disk_mb=16)
    forks = "n=0; while [ $((n += 1)) -lt 200 ]; do sleep 9 & done"
    steps = [VANDALISM[name] for name in ("kills everything", "leaves a FIFO", "fills the disk")]
    assert episode(forks, *steps, sandbox=sandbox).grade.reward == 0
    assert containers_of(image) == []


@pytest.mark.slow
def test_with_collimate_an_image_is_a_template(tmp_path):
    with serving(gateway=False) as sandbox:
        self_test(tmp_path, {"image": sandbox.template, "solution": SOLVE}, sandbox)
        with pytest.raises(InputError, match=r"tasks.jsonl:1: .* has no template `rust`"):
            self_test(tmp_path, {"image": "rust"}, sandbox)


BARE = {"outputs": None, "verify": None}
CHECKED = {"outputs": ["out"], "verify": "grep 42 out"}


def grade_with_settings(folder, *steps, **settings):
    def scenario(pool):
        return play(environment_of(pool, folder, BARE, **CHECKED | settings), *steps)

    return with_pool(SandboxConfig(), scenario)[0].grade


def test_setup_outputs_and_verify(tmp_path):
    assert grade_with_settings(tmp_path, setup=SOLVE).reward == 1
    assert grade_with_settings(tmp_path, setup=SOLVE, outputs=[]).reward == 0


def test_a_setup_past_its_own_limit_is_no_reward(tmp_path):
    assert grade_with_settings(tmp_path, setup="sleep 5", setup_timeout_s=0.1).reward is None


def test_a_command_or_a_check_past_its_own_limit_has_failed(tmp_path):
    assert grade_with_settings(tmp_path, f"sleep 5; {SOLVE}", timeout_s=0.1).reward == 0
    assert grade_with_settings(tmp_path, verify="sleep 5", verify_timeout_s=0.1).reward == 0


def test_preflight_tries_the_solution(tmp_path):
    def scenario(pool):
        environment = environment_of(pool, tmp_path, solution="echo 41 > out")
        return environment.self_test(environment.eval_tasks[0])

    with pytest.raises(InputError, match="`solution` fails"):
        with_pool(SandboxConfig(), scenario)


@pytest.mark.parametrize(
    ("settings", "images"),
    [
        ({}, ["usual", "usual"]),
        ({"image": "a"}, ["a", "a"]),
        ({"verifier_image": "b"}, ["usual", "b"]),
    ],
)
def test_task_and_verifier_each_get_their_image(tmp_path, monkeypatch, settings, images):
    opened = []

    class StandIn(SubprocessBackend):
        async def start(self):
            await super().start()
            opened.clear()  # it tries a sandbox of its own

        async def open(self):
            opened.append(self._config.image)
            return await super().open()

    async def scenario(pool):
        environment = environment_of(pool, tmp_path, **settings)
        await environment.start()
        await play(environment)

    monkeypatch.setattr(pool_module, "build_sandbox_backend", lambda config, *_: StandIn(config))
    with_pool(SandboxConfig(backend="container", image="usual"), scenario)
    assert opened == images
