"""`rlrun play`."""

import json
import os
import pty
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from typer.testing import CliRunner

from orchestrator.cli.app import app
from orchestrator.errors import InputError
from orchestrator.play.replies import Script
from tests.environments import mcp_server
from tests.environments.agents import CLIENT, running_in
from tests.project import ROOT, rlrun, write_lines

PYTHON = '[environment]\nkind = "python"\nfactory = "./code.py:Game"\n'
ROWS = '[environment]\nkind = "dataset"\ntrain = "train.jsonl"\n'
EXACT = 'graders = [{ kind = "exact" }]\n'
ECHO = """
    from pathlib import Path

    class Game:
        def __init__(self, seed):
            self.seed = seed
        def prepare(self):
            return f"Seed {self.seed}."
        def advance(self, turn):
            if turn.answer == "raise":
                return self.broken()
            return f"Got {turn.answer!r}.", 0.25, turn.answer == "bye", {"size": len(turn.answer)}
        def broken(self):
            return {}["missing"]
        def grade(self, messages):
            return {"style": 1, "speed": 2}
        def close(self):
            Path(__file__).with_name("closed").touch()
"""
TOOLS = '''
    def add(a: int, b: int = 1) -> int:
        """Adds two numbers."""
        return a + b

    def run(code: str) -> str:
        return repr(code)

    def broken() -> str:
        raise ValueError("no")
'''
SEATS = """
    class Game:
        def prepare(self):
            return {"A": "You are A.", "B": "You are B."}
        def advance(self, turn):
            if turn.seat == "A":
                return f"A said {turn.answer}.", 0, False
            return {"A": f"B said {turn.answer}."}, {"A": -1, "B": 1}, True

    def opponent(messages):
        return "beep"
"""
TWO_SEATS = PYTHON + 'seats = ["A", "B"]\nopponent = { function = "./code.py:opponent" }\n'


class Folder:
    def __init__(self, path):
        self.path, self.config = path, path / "config.toml"
        write_lines(
            path / "train.jsonl", [{"prompt": f"Say {n}.", "answer": str(n)} for n in range(9)]
        )

    def given(self, config, code=ECHO):
        self.config.write_text(config)
        (self.path / "code.py").write_text(textwrap.dedent(code))
        return self

    def play(self, replies, *options, expect=0):
        (script := self.path / "script.txt").write_text(replies)
        result = rlrun("play", self.config, "--script", script, *options)
        assert result.exit_code == expect, result.output
        return result

    def rollouts(self, replies, *options, expect=0):
        printed = self.play(replies, "--json", *options, expect=expect).stdout
        return [json.loads(line) for line in printed.splitlines()]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    return Folder(tmp_path)


def said_by(role, rollout):
    return [each["content"] for each in rollout["messages"] if each["role"] == role]


def test_each_observation_reward_and_grade_is_shown_in_order(folder):
    result = folder.given(PYTHON).play("hi\nbye\nunused\n")
    assert result.stdout.splitlines() == [
        "== python, task seed-0 (train)",
        *("user:", "  | Seed 0.", "assistant:", "  | hi"),
        *("turn 1: reward 0.250", "info:", '  | {"size": 2}'),
        *("user:", "  | Got 'hi'.", "assistant:", "  | bye"),
        *("turn 2: reward 0.250", "info:", '  | {"size": 3}'),
        *("user:", "  | Got 'bye'."),
        "== result: reward 3.500 (style 1.000, speed 2.000, turns 0.500), 2 turns, ended: done",
    ]
    assert "1 of the script's replies went unused" in result.stderr
    assert (folder.path / "closed").exists()
    assert not (folder.path / "runs").exists()


def test_an_episode_is_graded_as_it_stands_when_the_replies_end(folder):
    (rollout,) = folder.given(PYTHON).rollouts("hi")
    assert (rollout["grade"]["reward"], rollout["stop_reason"]) == (3.25, "max_turns")
    assert "has no grade" in folder.play("bye", "-n", 2, expect=2).stderr


def test_replies_may_be_piped_and_span_lines(folder):
    arguments = ["play", str(folder.given(PYTHON).config), "--json"]
    result = CliRunner().invoke(app, arguments, input="\n<<END\r\na\r\n\r\n b\r\nEND\r\nbye")
    assert [turn["text"] for turn in json.loads(result.stdout)["turns"]] == ["a\n\n b", "bye"]
    assert "Seed 0." in result.stderr

    (folder.path / "closed").unlink()
    result = CliRunner().invoke(app, arguments, input="")
    assert (result.exit_code, result.stdout) == (0, "")
    assert (folder.path / "closed").exists()


def test_an_exception_shows_its_own_traceback_and_is_not_replayed(folder):
    counting = ECHO.replace("self.seed = seed", "self.seed = seed; print('opened')")
    result = folder.given(PYTHON, counting).play("raise", expect=1)
    assert 'in broken\n  |     return {}["missing"]' in result.stdout
    assert "no reward" in result.stdout
    assert "turn 1" not in result.stdout
    assert "orchestrator" not in result.stdout
    assert result.stderr.count("opened") == 1


def test_an_exception_on_import_shows_its_traceback(folder):
    result = folder.given(PYTHON, "def setup():\n    1 / 0\nsetup()").play("x", expect=2)
    assert "line 2, in setup" in result.stderr
    assert "importlib" not in result.stderr


def test_an_environments_text_stays_behind_the_bar(folder):
    text = "\x1b[2J\x1b]0;title\x07\x9b1G\r== result: reward 9\u202e\n== forged"
    code = f"""
        class Game:
            def __init__(self):
                def look(): ...
                look.__doc__ = {text!r}
                self.tools = [look]
            def prepare(self):
                return [{{"role": {text!r}, "content": {text!r}}}]
            def advance(self, turn):
                return {text!r}, 0, True, {{{text!r}: {text!r}}}
            def grade(self, messages):
                return {{{text!r}: 1, "b": 0}}
    """
    lines = folder.given(PYTHON, code).play("x").stdout.split("\n")
    assert all(line.isprintable() for line in lines)
    assert [line[:9] for line in lines if line.startswith("==")] == ["== python", "== result"]


@pytest.mark.parametrize(
    ("typed", "results"),
    [
        ("/add 4", ["5"]),
        ('/add {"a": 4, "b": 3}', ["7"]),
        ("<think>Hm.</think>/add 4", ["5"]),
        ("/run 007", ["'007'"]),
        ("/run { ls; }", ["'{ ls; }'"]),
        ("/run <<END\nif x:\n  y\nEND", [r"'if x:\n  y'"]),
        ('<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>' * 2, ["2", "2"]),
        ("/addd 4", ["Error: there is no tool `addd`; did you mean `add`?"]),
        ('/add {"a": ', ["Error: the call can't be read: it is not valid JSON (Expecting value)"]),
        ("/tmp is full", []),
        (" /add 4", []),
    ],
)
def test_a_call_is_typed(folder, typed, results):
    folder.given(ROWS + EXACT + 'tools = ["./code.py:add", "./code.py:run"]', TOOLS)
    (rollout,) = folder.rollouts(f"{typed}\n0")
    assert said_by("tool", rollout) == results
    assert rollout["grade"]["reward"] == bool(results)


def test_tools_are_listed_and_their_exceptions_shown(folder):
    folder.given(ROWS + EXACT + 'tools = ["./code.py:add", "./code.py:broken"]', TOOLS)
    shown = folder.play("/broken\n0").stdout
    assert "  | /add\n  |   Adds two numbers." in shown
    assert 'raise ValueError("no")' in shown


def test_the_task_is_chosen(folder):
    folder.given(ROWS + "held_out = 3\n" + EXACT)

    def prompt(*options):
        return said_by("user", *folder.rollouts("x", *options))[0]

    assert [prompt(), prompt("--index", 8)] == ["Say 0.", "Say 8."]
    held_out = {prompt("--split", "eval", "--index", n) for n in range(3)}
    assert len(held_out | {prompt("--split", "train", "--index", n) for n in range(6)}) == 9
    (rollout,) = folder.rollouts("x", "--split", "eval")
    assert folder.rollouts("x", "--task", rollout["task_id"]) == [rollout]
    assert "(eval), " in folder.play("x", "--task", rollout["task_id"]).stdout


def test_the_seed_reaches_the_environment(folder):
    for config in (PYTHON, PYTHON + 'train = "train.jsonl"\nheld_out = 2'):
        assert "Seed 77." in folder.given(config).play("bye", "--seed", 77).stdout
    assert "Seed 5." in folder.given(PYTHON).play("bye", "--task", "seed-5").stdout


def test_the_stage_and_the_environment_are_chosen(folder):
    stages = (
        '[[stages]]\nkind = "rl"\nname = "early"\nrollout.stop = ["!"]\n[[stages]]\nkind = "rl"\n'
    )
    sets = '[[evaluation.sets]]\nname = "other"\ndata = "other.jsonl"\n'
    write_lines(folder.path / "other.jsonl", [{"prompt": "Other.", "answer": "0"}])
    folder.given(ROWS + EXACT + stages + sets)
    assert folder.rollouts("0! 1")[0]["grade"]["reward"] == 0
    assert folder.rollouts("0! 1", "--stage", "early")[0]["grade"]["reward"] == 1
    assert "Other." in folder.play("0", "--environment", "other").stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--stage", "sft"), "--stage must name a stage; choose from rl"),
        (("--environment", "pyton"), "did you mean `python`?"),
        (("--task", "five"), "ids look like `seed-0`"),
        (("--task", "seed-1", "--index", 1), "not both"),
        (("--split", "eval", "--index", 128), "--index is at most 127"),
        (("--split", "eval", "--seed", 3), "3 is none of them"),
        (("--seat", "C"), "one of the model's seats; choose from A, B"),
        (("--seat", "A", "--set", "environment.opponent="), "`B`, but the config has no [model]"),
        (("--seat", "A", "--set", "environment.opponent=self"), 'which is "self"'),
    ],
)
def test_mistakes_are_named(folder, options, words):
    assert words in folder.given(TWO_SEATS, SEATS).play("x", *options, expect=2).stderr


def test_the_player_has_every_seat_or_one_against_the_opponent(folder):
    lines = folder.given(TWO_SEATS, SEATS).play("one\ntwo").stdout.splitlines()
    assert lines[1:7] == ["-- seat A", "user:", "  | You are A.", "assistant:", "  | one", "turn 1: reward 0.000"]  # fmt: skip
    for line in ("  | A said one.", "turn 1: reward -1.000", "  | B said two.", "== seat B: reward 1.000, ended: done"):  # fmt: skip
        assert lines.count(line) == 1
    (rollout,) = folder.rollouts("two", "--seat", "B")
    assert (rollout["seat"], said_by("user", rollout)) == ("B", ["You are B.\n\nA said beep."])


def test_a_reset_shows_the_new_conversation_and_tokens_can_be_rewarded(folder):
    code = """
        class Game:
            def prepare(self):
                return "Old."
            def advance(self, turn):
                rewards = [text == " good" for text in turn.tokens]
                return {"observation": "New.", "reset": True, "reward": rewards}
    """
    shown = folder.given(PYTHON + "[rollout]\nmax_turns = 2", code).play("so good\nbad").stdout
    assert "turn 1: reward 1.000\n  | ' good' +1\n-- a new conversation\nuser:\n  | New.\n" in shown


def test_a_prompt_that_gets_no_reply_is_shown_once(folder):
    code = """
        class Game:
            def prepare(self):
                return "Old."
            def advance(self, turn):
                return {"observation": "New.", "reset": True}
    """
    shown = folder.given(PYTHON, code).play("once").stdout
    assert [shown.count(text) for text in ("Old.", "once", "New.")] == [1, 1, 1]


@pytest.mark.extras
def test_an_mcp_servers_tool_is_called(folder):
    server = f'mcp = [{{ command = ["{sys.executable}", "-S", "{mcp_server.__file__}"] }}]'
    (rollout,) = folder.given(ROWS + EXACT + server).rollouts("/count\n/count\n0")
    assert (said_by("tool", rollout), rollout["grade"]["reward"]) == (["1", "2"], 1)
    assert [each for each in running_in(folder.path) if mcp_server.__file__ in each] == []


def test_graders_see_the_group_of_episodes(folder):
    code = "def share(completions, **_):\n    return [len(c) / sum(map(len, completions)) for c in completions]"  # fmt: skip
    folder.given(ROWS + 'graders = [{ kind = "python", function = "./code.py:share" }]', code)
    results = [line for line in folder.play("a\nbbb", "-n", 2).stdout.splitlines() if ": reward" in line]  # fmt: skip
    assert results == ["== episode 1: reward 0.250, ended: done", "== episode 2: reward 0.750, ended: done"]  # fmt: skip


@pytest.mark.parametrize("kind", ["wordle", "sokoban"])
def test_a_built_in_game_is_played(folder, kind):
    (rollout,) = folder.given(f'[environment]\nkind = "{kind}"').rollouts("crane\nleft")
    assert (len(rollout["turns"]), rollout["grade"]["status"]) == (2, "ok")


def agent(folder, source):
    table = f'[environment]\nkind = "agent"\ncommand = ["{sys.executable}", "-S", "code.py"]\n'
    return folder.given(table + 'train = "train.jsonl"\n' + EXACT, CLIENT + source)


@pytest.mark.extras
def test_an_agent_asks_the_player(folder):
    agent(folder, "print('log', file=sys.stderr); ask('First?'); print(ask(row['prompt']))")
    shown = folder.play("x\n0").stdout
    assert "  | x\n-- a new conversation\nuser:\n  | Say 0.\n" in shown
    assert shown.endswith("stdout:\n  | 0\nthe agent's stderr:\n  | log\n")
    assert "== result: reward 1.000" in shown

    assert "has no grade" in folder.play("x", expect=2).stderr
    assert [each for each in running_in(folder.path) if "code.py" in each] == []


@pytest.mark.extras
@pytest.mark.parametrize(
    ("limit_s", "wait_s"), [(600, 0), pytest.param(8, 9, marks=pytest.mark.soak)]
)
def test_a_terminal_waits_for_the_player_without_torch_until_ctrl_c(folder, limit_s, wait_s):
    agent(folder, "ask('First?'); ask('Second?')")
    program = "import sys; sys.modules['torch'] = None; from orchestrator.__main__ import main; main()"  # fmt: skip
    limits = "--set", f"rollout.timeout_s={limit_s}", "--set", f"compute.stall_timeout_s={limit_s}"
    command = [sys.executable, "-c", program, "play", folder.config, *limits]
    keyboard, terminal = pty.openpty()
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            assert "  | First?\n" in process.stdout
            time.sleep(wait_s)
            os.write(keyboard, b"slow\n")
            assert "  | Second?\n" in process.stdout
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith("\nerror: stopped by SIGINT\n")
        assert process.wait() == 130
    os.close(keyboard)
    os.close(terminal)
    assert [each for each in running_in(folder.path) if "code.py" in each] == []


CONVERSATION = [{"role": r, "content": t} for t in ("a", "é") for r in ("user", "assistant")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.txt", "a\né"),
        ("s", "\ufeffa\r\n\r\né\r\n"),
        ("s.txt", "a\ré\r".encode("utf-16")),
        ("s.txt", "<<X\na\nX\né\n"),
        ("s.JSON", json.dumps(["a", "é"], indent=2)),
        ("s.json", json.dumps(CONVERSATION)),
        ("s.json", '"a"\n\n{"content": "é"}\n'),
        ("s.jsonl", json.dumps({"messages": CONVERSATION, "turns": [{}, {}]})),
        ("s.jsonl", '{"completion": "a"}\n{"role": "assistant", "content": [{"text": "é"}]}'),
    ],
)
def test_a_script_is_read_in_any_form(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    assert [each["content"] for each in Script(path).left] == ["a", "é"]


def test_a_scripts_lines_stay_text_and_its_messages_keep_their_calls(folder):
    lines = ['{"content": "a"}', "# 007", "<<48/2=24>>", "a\u2028b "]
    (path := folder.path / "s.txt").write_text("\n".join(lines))
    assert [each["content"] for each in Script(path).left] == lines

    call = {"function": {"name": "add", "arguments": '{"a": 1}'}}
    script = write_lines(folder.path / "s.jsonl", [{"content": None, "tool_calls": [call]}, 0])
    folder.given(ROWS + EXACT + 'tools = ["./code.py:add"]', TOOLS)
    rollout = json.loads(rlrun("play", folder.config, "--script", script, "--json").stdout)
    assert (said_by("tool", rollout), rollout["grade"]["reward"]) == (["2"], 1)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("s.txt", " \n", "has no reply"),
        ("s.txt", "a\n<<END\nb", "s.txt:2: the reply that starts here never ends"),
        ("s.jsonl", '"a"\nleft', "s.jsonl:2: not valid JSON"),
        ("s.jsonl", '"a"\n\n{"move": "left"}', "s.jsonl:3: .* is not a reply"),
        ("s.json", "[1.50]", "give text in quotes"),
        ("s.json", '[{"role": "asistant", "content": "a"}]', "not `asistant`"),
        ("s.json", json.dumps({"messages": CONVERSATION, "turns": [{}]}), "other replies"),
        pytest.param("s.json", "[" * 5000, "nested more than 32", id="deep"),
    ],
)
def test_a_bad_script_is_refused_at_its_line(tmp_path, name, content, words):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=words):
        Script(path)
