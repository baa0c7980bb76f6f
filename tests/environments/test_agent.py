"""`kind = "agent"`: what a program is given, what it returns, and how it may fail."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from orchestrator.config.run import Config
from orchestrator.environments.agent.config import AgentConfig
from orchestrator.environments.dataset import DatasetConfig
from orchestrator.launch.resume_compatibility import check_resume_changes
from orchestrator.rollout import chat_model
from orchestrator.stages import evaluate
from orchestrator.store.run_folder import RunFolder
from tests.environments.agents import EXACT, SHELL_AGENT, AgentProject, inline, running_in
from tests.project import write_lines


@pytest.fixture
def agents(tmp_path):
    project = AgentProject(tmp_path)
    yield project
    assert running_in(tmp_path) == []


def echo(number, _):
    return str(number)


def by_reply(run):
    return {each["messages"][1]["content"]: each for each in run.rollouts("eval")}


def test_graders_score_what_it_prints_and_its_own_reward_is_added(agents):
    agent = agents.agent("""
        said = ask(row["prompt"])
        print("thinking aloud", os.environ["OPENAI_BASE_URL"], file=sys.stderr)
        reward({"style": 0.25})
        print(said.removeprefix("It is "))
    """)
    run = agents.evaluate(lambda n, _: f"It is {n or 'unclear'}", agent, tasks=2)
    wrong, right = by_reply(run)["It is unclear"], by_reply(run)["It is 1"]
    assert (wrong["grade"]["reward"], right["grade"]["reward"]) == (0.25, 1.25)
    assert right["grade"]["components"] == {"style": 0.25, "exact": 1}
    assert (right["completion"], right["stderr"]) == ("1", "thinking aloud [chat URL]/v1")


@pytest.mark.skipif(not shutil.which("curl"), reason="it needs curl")
def test_a_shell_script_is_an_agent_even_behind_a_proxy(agents, monkeypatch):
    agents.write("agent.sh", SHELL_AGENT + 'echo ".$reply" > "$RLRUN_REWARD_FILE"; echo 9')
    proxy = {"http_proxy": agents.folder.as_uri(), "no_proxy": "intranet"}
    agent = agents.table(["sh", "agent.sh"], graders=None, env=proxy)
    run = agents.evaluate(echo, agent, tasks=3)
    assert {said: r["grade"]["reward"] for said, r in by_reply(run).items()} == {
        "0": 0,
        "1": 0.1,
        "2": 0.2,
    }


def test_only_the_secrets_that_the_config_names_reach_it_and_none_is_saved(agents, monkeypatch):
    hidden = {
        "OPENAI_API_KEY": "real-openai-0123456789",
        "ANTHROPIC_AUTH_TOKEN": "real-anthropic-0123456789",
        "DATABASE": "postgres://ann:real-0123456789@db",
        "BACKUP": "sk-real-0123456789abcdef",
        "OPENAI_PROXY": "real",
    }
    for name, value in (hidden | {"SEARCH_KEY": "passed-9876543210", "LEVEL": "3"}).items():
        monkeypatch.setenv(name, value)
    agent = agents.agent(
        """
        json.dump(dict(os.environ), open("seen.json", "w"))
        print(ask(row["prompt"]), os.environ["SEARCH_KEY"])
        print(os.environ["SEARCH_KEY"], file=sys.stderr)
        """,
        pass_env=["SEARCH_KEY"],
        env={"MODE": "fast"},
    )
    (rollout,) = agents.evaluate(echo, agent, tasks=1).rollouts("eval")
    seen = json.loads((agents.folder / "seen.json").read_text())
    assert set(hidden.values()).isdisjoint(seen.values())
    assert [seen[name] for name in ("SEARCH_KEY", "LEVEL", "MODE", "PATH")] == [
        "passed-9876543210",
        "3",
        "fast",
        os.environ["PATH"],
    ]
    assert seen["OPENAI_BASE_URL"] == seen["OPENAI_API_BASE"] == seen["ANTHROPIC_BASE_URL"] + "/v1"
    assert seen["OPENAI_API_KEY"] == seen["ANTHROPIC_API_KEY"] != ""
    assert seen["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    assert not Path(seen["RLRUN_REWARD_FILE"]).parent.exists()
    assert (rollout["completion"], rollout["stderr"]) == ("0 [SEARCH_KEY]", "[SEARCH_KEY]")


MISBEHAVING = """
    said = ask(row["prompt"])
    if said == "crash": raise ValueError("cannot read that")
    if said == "abort": os.kill(os.getpid(), 9)
    if said == "hang": os.system("echo stuck >&2; setsid sleep 600 & sleep 600")
    if said == "nan": reward("NaN")
    if said == "prose": reward("very good")
    if said == "loop":
        while True: ask(row["prompt"])
    while said == "flood": print("x" * 99999)
    while said == "log": print("x" * 99999, file=sys.stderr)
    if not os.fork():
        os.setsid()
        if not os.fork(): os.execve("/bin/sleep", ["sleep", "600"], {})
        os._exit(0)
    os.wait()
    print(said)
"""
CAUSES = {
    "crash": "exited with code 1: ValueError: cannot read that",
    "abort": "was ended by signal 9",
    "hang": "over rollout.timeout_s (3)",
    "nan": "the reward is nan",
    "prose": "holds 'very good'",
    "loop": "stopped at rollout.max_turns",
    "flood": "more than 1 MiB to stdout",
    "log": "more than 16 MiB to stderr",
}


def test_a_reply_that_breaks_the_agent_fails_and_costs_no_other_rollout(agents):
    replies = [*map(str, range(32)), *CAUSES]
    agent = agents.agent(MISBEHAVING, max_episodes=3)
    limits = "rollout.max_turns=2", "rollout.timeout_s=3"
    run = agents.evaluate(lambda n, _: replies[n], agent, *limits, tasks=len(replies))
    rollouts = by_reply(run)
    assert [rollouts[said]["grade"]["reward"] for said in replies[:32]] == [1] * 32
    for said, cause in CAUSES.items():
        grade = rollouts[said]["grade"]
        assert (said, grade["status"], grade["reward"]) == (said, "failed", 0)
        assert cause in grade["detail"]
    assert "Traceback" in rollouts["crash"]["stderr"]
    assert rollouts["hang"]["stderr"] == "stuck"
    assert len(rollouts["log"]["stderr"]) < 10_000


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import nothing_like_it", "ModuleNotFoundError: No module named 'nothing_like_it'"),
        ("print('no key', file=sys.stderr)", "ANTHROPIC_BASE_URL\nIts stderr ends:\nno key"),
        ("time.sleep(600)", "still running after rollout.timeout_s"),
        ("ask([])", "request was refused: messages"),
        ("print(ask('0'))", "nothing gives `agent` a reward"),
    ],
)
def test_preflight_refuses_an_agent_that_cannot_work(agents, source, message):
    limit = f"rollout.timeout_s={0.1 if 'sleep' in source else 600}"
    run = agents.evaluate(echo, agents.agent(source, graders=None), limit, tasks=1, expect=2)
    assert message in run.result.stderr


def test_a_clients_retry_gets_the_reply_that_was_lost(agents):
    agent = agents.agent("print(*(ask('0', x_stainless_retry_count=n) for n in (0, 1, 0)))")
    replies = iter("abc")
    (rollout,) = agents.evaluate(lambda *_: next(replies), agent, tasks=1).rollouts("eval")
    assert (rollout["completion"], len(rollout["turns"])) == ("a a b", 2)


def test_an_outage_of_the_agents_own_service_is_not_a_wrong_answer(agents, monkeypatch):
    monkeypatch.setattr(evaluate, "RETRY_DELAYS_S", ())
    agent = agents.agent(
        """
        said = ask(row["prompt"])
        if said == "2": open("down", "w")
        if os.path.exists("down"): sys.exit("the search service is down")
        print(said)
        """,
        max_episodes=1,
    )
    run = agents.evaluate(echo, agent, tasks=4)
    assert [each["grade"]["reward"] for each in run.rollouts("eval")] == [1, 1, None, None]


def test_the_exit_code_75_reports_an_outage(agents, monkeypatch):
    monkeypatch.setattr(evaluate, "RETRY_DELAYS_S", ())
    agent = agents.agent("print(ask(row['prompt'])); sys.exit(75 * row['answer'])")
    run = agents.evaluate(echo, agent, tasks=2)
    assert [each["grade"]["status"] for each in run.rollouts("eval")] == ["ok", "error"]


def test_a_row_on_which_it_cannot_start_does_not_refuse_the_run(agents, monkeypatch):
    monkeypatch.setattr(evaluate, "RETRY_DELAYS_S", ())
    agent = agents.agent("1 / row['answer']; print(ask(row['prompt']))")
    run = agents.evaluate(echo, agent, tasks=2)
    assert [each["grade"]["reward"] for each in run.rollouts("eval")] == [None, 1]
    assert "ZeroDivisionError" in run.result.stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"command": "python agent.py"}, "must be a list"),
        ({"command": ["python", "agnt.py"]}, "did you mean `agent.py`?"),
        ({"command": ["./agent.py"]}, "is not executable"),
        ({"command": ["no-such-program"]}, "there is no program `no-such-program` on the PATH"),
        ({"pass_env": ["NEVER_SET_KEY"]}, "the variable NEVER_SET_KEY is not set"),
        ({"env": {"OPENAI_BASE_URL": "x"}}, "rlrun sets OPENAI_BASE_URL"),
        ({"task_columns": ["issue"]}, "no column `issue` for `task_columns`"),
    ],
)
def test_a_mistake_in_its_table_is_named(agents, keys, message):
    agents.write("agent.py", "")
    table = agents.table(**{"command": ["python", "agent.py"]} | keys)
    assert message in agents.evaluate(echo, table, tasks=1, expect=2).result.output


@pytest.mark.parametrize(
    ("column", "template"), [("prompt", None), ("question", "Solve: {{ question }}")]
)
def test_its_rows_are_split_as_those_of_a_data_set(tmp_path, column, template):
    rows = [{column: f"task {n // 2}", "answer": n} for n in range(100)]
    shared = {"train": str(write_lines(tmp_path / "rows.jsonl", rows)), "held_out": 10}
    agent = AgentConfig(kind="agent", command=["true"], **shared).build(None)
    data_set = DatasetConfig(kind="dataset", prompt=template, **shared).build(None)
    assert list(agent.eval_tasks) == list(data_set.eval_tasks)
    trained = {task.row[column] for task in agent.train_tasks}
    assert trained.isdisjoint(task.row[column] for task in agent.eval_tasks)


def test_it_runs_a_named_set_unless_that_has_its_own_prompt(agents):
    data = str(write_lines(agents.folder / "more.jsonl", [{"prompt": "7", "answer": "7!"}]))
    alone = {"name": "alone", "data": data, "prompt": "8", "graders": EXACT}
    sets = f"evaluation.sets={inline([{'name': 'more', 'data': data}, alone])}"
    run = agents.evaluate(echo, agents.agent("print(ask(row['prompt']) + '!')"), sets, tasks=1)
    found = {
        r["environment"]: (r["completion"], r["grade"]["reward"]) for r in run.rollouts("eval")
    }
    assert found == {"agent": ("0!", 0), "more": ("7!", 1), "alone": (None, 0)}


def test_an_edit_to_one_of_its_modules_changes_what_its_set_measures(agents):
    """A resume that is forced past the edit then measures the starting model again."""
    agents.write("helper.py", "MARK = '!'")
    agent = agents.agent("import helper; print(ask(row['prompt']) + helper.MARK)")
    run = agents.evaluate(echo, agent, tasks=1)
    agents.write("helper.py", "MARK = ''")
    folder = RunFolder(run.path)
    config = Config.model_validate(folder.settings())
    assert check_resume_changes(config, folder, {}, force=True).alters_sets


LEAVES_A_CALL = """
    said = ask(row["prompt"])
    if said != "0":
        call = send("99")
        if said == "waits" and os.path.exists("replayed"): receive(call)
        while not os.path.exists("asked"): time.sleep(0.01)
        if said == "waits": open("replayed", "w")
        if said == "crash": sys.exit(1)
    print(said)
"""


@pytest.mark.parametrize(
    ("said", "grade"),
    [("1", ("ok", 1)), ("7", ("ok", 0)), ("crash", ("failed", 0)), ("waits", ("error", None))],
)
def test_an_unanswered_call_costs_the_reward_only_if_it_waits(agents, monkeypatch, said, grade):
    monkeypatch.setattr(evaluate, "RETRY_DELAYS_S", ())
    monkeypatch.setattr(chat_model, "UNANSWERED_CALL_S", 0.1 if said == "waits" else 600)

    def say(number, _):
        if number != 99:
            return said if number else "0"
        (agents.folder / "asked").touch()
        while running_in(agents.folder):
            time.sleep(0.05)
        return "late"

    rollout = by_reply(agents.evaluate(say, agents.agent(LEAVES_A_CALL), tasks=2))[said]
    assert (rollout["grade"]["status"], rollout["grade"]["reward"]) == grade
