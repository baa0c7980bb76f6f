"""Episodes and preflight of Harbor tasks, without their images."""

import json

import pytest

from orchestrator.bundled import CONFIGS
from orchestrator.errors import InputError, RunError
from tests.configs import write
from tests.environments.harboring import (
    FILES,
    OLDER,
    REWARD,
    SOLVE,
    check,
    played,
    task_folder,
    with_environment,
)
from tests.environments.shelling import play, results
from tests.project import rlrun

pytestmark = pytest.mark.usefixtures("sandbox_cache")


def test_the_model_has_bash_and_the_files_but_not_the_tests_or_the_solution(tmp_path, caplog):
    look = f"[[ -f number ]] && pwd; ls -A /tests /solution; cat {tmp_path}/tests/test.sh"
    rollout = played(task_folder(tmp_path), look, SOLVE)
    assert rollout.messages[0] == {"role": "user", "content": "Copy the number.\n"}
    assert results(rollout)[0]["stdout"] == "/app\n/solution:\n\n/tests:\n"
    assert rollout.grade.reward == 1
    assert "is not using the tasks' images" in caplog.text


def test_the_older_layout_is_graded_by_its_exit_code_and_copied_without_its_tests(tmp_path):
    check(task_folder(tmp_path, base=OLDER))
    rollout = played(tmp_path, "LC_ALL=C ls")
    assert results(rollout)[0]["stdout"] == "Dockerfile\ndocker-compose.yaml\nnumber\n"
    assert rollout.grade.reward == 0


def test_only_an_allowed_variable_is_taken_from_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("ALLOWED", "yes")
    monkeypatch.setenv("OTHER", "a secret")
    files = {
        "task.toml": """
            [environment.env]
            A = "${ALLOWED}"
            B = "${OTHER:-default}"
            [verifier.env]
            SCORE = "0.25"
        """,
        "tests/test.sh": f"echo $SCORE > {REWARD}",
    }
    rollout = played(task_folder(tmp_path, files), "echo $A $B $SCORE", pass_env=["ALLOWED"])
    assert (results(rollout)[0]["stdout"], rollout.grade.reward) == ("yes default\n", 0.25)


def test_the_episode_ends_and_is_verified_when_its_commands_have_used_the_time(tmp_path):
    task_folder(tmp_path, {"task.toml": "[agent]\ntimeout_sec = 1"})
    rollout = played(tmp_path, f"{SOLVE}; sleep 600", "rm out")
    assert [each["reason"] for each in results(rollout)] in ([], ["time_limit"])
    assert rollout.grade.reward == 1
    assert "used up the task's time" in rollout.grade.detail


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("true", "wrote no reward in /logs/verifier; the verifier ended with exit code 0"),
        pytest.param(
            f"echo inf > {REWARD}", "holds 'inf', and not a finite number", marks=pytest.mark.soak
        ),
        pytest.param(
            f"echo 1 > {REWARD}; sleep 600", "killed at its limit on time", marks=pytest.mark.soak
        ),
    ],
)
def test_a_verifier_without_a_reward_scores_zero_and_keeps_its_output(tmp_path, script, reason):
    limit = "[verifier]\ntimeout_sec = 1" * ("sleep" in script)
    files = {"tests/test.sh": f"echo so far; {script}", "task.toml": limit}
    grade = played(task_folder(tmp_path, files), SOLVE).grade
    assert (grade.reward, grade.status) == (0, "ok")
    assert reason in grade.detail
    assert "so far" in json.dumps(grade.extras)


def test_a_separate_verifier_gets_only_the_artifacts(tmp_path):
    files = {
        "task.toml": """
            artifacts = ["/app/out", {source = "more", exclude = ["*.tmp"]}, "/app/absent"]
            [verifier]
            environment_mode = "separate"
            collect = [{command = "echo > /logs/artifacts/collected"}]
        """,
        "tests/Dockerfile": "FROM base\nCOPY . /tests/\n",
        "tests/test.sh": "echo $(find /app /logs/artifacts -type f | sort)",
    }
    work = f"{SOLVE}; mkdir more; touch other more/a more/b.tmp more/conftest.py"
    (output,) = played(task_folder(tmp_path, files), work).grade.extras.values()
    assert output == "/app/more/a /app/out /logs/artifacts/collected"


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"solution/solve.sh": "echo oops >&2; exit 3"}, r"earns 0 \(it ended with .* 3: oops"),
        pytest.param(
            {"tests/test.sh": f"echo 0.9 > {REWARD}"},
            "its reference solution earns 0.9",
            marks=pytest.mark.soak,
        ),
        ({"tests/test.sh": f"echo 1 > {REWARD}"}, "doing nothing earns full marks"),
        pytest.param(
            {"tests/test.sh": "echo curl: Could not resolve host"},
            'network = "verifier"',
            marks=pytest.mark.soak,
        ),
        pytest.param(
            {"solution/solve.sh": "echo Temporary failure resolving"},
            'network = "all"',
            marks=pytest.mark.soak,
        ),
        pytest.param(
            {"solution/solve.sh": "sleep 600 &\n"},
            "it seems to need a server",
            marks=pytest.mark.soak,
        ),
        (
            {"solution/solve.sh": None, "tests/test.sh": "PATH=/none; pytest"},
            "cannot start pytest.*sandbox.requirements",
        ),
    ],
)
def test_preflight_refuses_a_task_that_does_not_tell_its_solution_from_nothing(
    tmp_path, files, reason
):
    with pytest.raises(InputError, match=reason):
        check(task_folder(tmp_path, files))


@pytest.mark.soak
def test_a_task_that_is_about_a_conftest_needs_it_to_be_editable(tmp_path):
    files = {
        "solution/solve.sh": "echo 42 > conftest.py",
        "tests/test.sh": FILES["tests/test.sh"].replace("cat out", "cat conftest.py"),
    }
    with pytest.raises(InputError, match=r"undone in /app/conftest.py.*`editable`"):
        check(task_folder(tmp_path, files))
    check(tmp_path, editable=["conftest.py"])


def test_a_module_that_the_instruction_asks_for_stays_whatever_its_name(tmp_path):
    files = {
        "instruction.md": "Write `/app/code.py`, and no conftest.py.",
        "tests/test.sh": "echo *.py",
    }
    grade = played(task_folder(tmp_path, files), "touch code.py conftest.py json.py").grade
    assert list(grade.extras.values()) == ["code.py"]


@pytest.mark.soak
def test_preflight_tries_a_task_again_only_if_it_has_changed(tmp_path, caplog):
    async def sandboxes_opened(environment):
        opened, lasting = [], environment.sandboxes.lasting
        environment.sandboxes.lasting = lambda spec: opened.append(spec) or lasting(spec)
        await environment.self_test(environment.eval_tasks[0])
        return len(opened)

    caplog.set_level("INFO")
    task_folder(tmp_path, {"instruction.md": str(tmp_path)})
    assert [with_environment(tmp_path, sandboxes_opened) for _ in range(2)] == [2, 0]
    write(tmp_path / "tests" / "more", "")
    assert with_environment(tmp_path, sandboxes_opened) == 2
    assert "harbor: checked 1 of 1 task" in caplog.text


def test_a_task_that_changes_during_a_run_stops_it(tmp_path):
    async def scenario(environment):
        write(tmp_path / "tests" / "test.sh", f"echo 1 > {REWARD}")
        await play(environment)

    with pytest.raises(RunError, match="has changed since the run began"):
        with_environment(task_folder(tmp_path), scenario)


def test_the_example_passes_preflight():
    check(CONFIGS / "harbor" / "tasks")


@pytest.mark.soak
def test_play_takes_a_script(tmp_path):
    task_folder(tmp_path / "one")
    config = write(tmp_path / "config.toml", '[environment]\nkind = "harbor"\neval = "one"\n')
    call = {"function": {"name": "shell", "arguments": {"command": SOLVE}}}
    script = write(tmp_path / "script.json", json.dumps([{"tool_calls": [call]}, "done"]))
    result = rlrun("play", config, "--script", script, "--json")
    assert json.loads(result.stdout)["grade"]["reward"] == 1


@pytest.mark.slow
def test_a_run_trains_on_the_tasks_that_a_stage_kept_and_notices_a_changed_one(project):
    from tests import tiny
    from tests.model_server import byte_tokenizer
    from tests.serving.dialects import TEMPLATE

    model, tokenizer = project.folder / "model", byte_tokenizer(TEMPLATE)
    tiny.model(vocab_size=len(tokenizer), max_position_embeddings=1024).save_pretrained(model)
    tokenizer.save_pretrained(model)
    for number in range(3):
        task_folder(project.folder / "tasks" / f"t{number}", {"instruction.md": f"Do {number}."})
    (project.folder / "code.py").write_text("def row(row): return {'prompt': row['id']}")
    settings = project.config.read_text().replace('"dataset"', '"harbor"')
    project.config.write_text(settings.replace('"train.jsonl"', '["tasks"]\nmap = "./code.py:row"'))
    run = project.run(
        "stages=[{kind='generate', samples=2}, {kind='rl', environment={train='stage:generate'}}]",
        *("training.steps=1", "rollout.group_size=2", "evaluation=", f"model.base={model}"),
    )
    trained, held_out = ({e["task_id"] for e in run.rollouts(side)} for side in ("train", "eval"))
    assert (len(held_out), trained & held_out) == (1, set())
    assert trained
    assert trained | held_out <= {"t0", "t1", "t2"}
    assert "already finished" in run.resume().stderr
    assert rlrun("regrade", run.path, "--eval", "harbor").exit_code == 0
    write(project.folder / "tasks" / "t1" / "tests" / "more", "")
    assert "has changed since the run" in rlrun("regrade", run.path, "--eval", "harbor").stderr
    assert "the task `t1` has changed" in run.resume(expect=2).stderr
