"""MCP servers as tools: what the model is shown, whose fault a failure is, and clean-up."""

import asyncio
import json
import shutil
import sys
import time
from contextlib import asynccontextmanager
from importlib.metadata import version

import pytest

from orchestrator.environments.mcp.content import result_text, with_references_inlined
from orchestrator.environments.mcp.servers import MAX_ABANDONED_CALLS
from orchestrator.environments.tools import ToolUnavailableError
from orchestrator.errors import InputError, RunError
from orchestrator.records import ToolCall, Turn
from orchestrator.stages import evaluate
from tests.configs import faults, only_fault
from tests.environments import mcp_server
from tests.environments.agents import EXACT, inline, running_in
from tests.integrations.harness import started
from tests.loopback import Loopback, Reply
from tests.project import rlrun, write_lines
from tests.sandbox.driving import eventually
from tests.scripted import ScriptedProject

COMMAND = [sys.executable, "-S", "server.py"]


class McpProject(ScriptedProject):
    def table(self, **keys):
        return {"command": COMMAND, "cwd": str(self.folder)} | keys

    def using(self, *servers):
        return f"environment.mcp={inline(list(servers))}", f"environment.graders={inline(EXACT)}"

    def environment(self, *servers, **keys):
        rows = str(self.folder / "train.jsonl")
        return started(kind="dataset", eval=rows, graders=EXACT, mcp=list(servers), **keys)

    def play(self, server, *calls, timeout_s=None):
        """What the model is told of each call."""

        async def playing():
            async with self.environment(server) as own, episode(own, timeout_s) as call:
                return [await call(*each) for each in calls]

        return asyncio.run(playing())

    def refusal(self, *servers, **keys):
        async def starting():
            async with self.environment(*servers, **keys):
                pass

        with pytest.raises(InputError) as raised:
            asyncio.run(starting())
        return str(raised.value)

    @property
    def starts(self):
        return len((self.folder / "starts").read_text().split())


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "RETRY_DELAYS_S", (0,))
    shutil.copy(mcp_server.__file__, tmp_path / "server.py")
    yield McpProject(tmp_path)
    assert running_in(tmp_path) == []


@asynccontextmanager
async def episode(environment, timeout_s=None):
    session = environment.open(environment.eval_tasks[0], 0, 0)
    session.tool_timeout_s = timeout_s

    async def call(name, arguments=None):
        turn = Turn("", 1, "stop", 0, tool_calls=[ToolCall(name, arguments or {})])
        return (await session.advance(turn)).observations[0]["content"]

    try:
        await session.prepare()
        yield call
    finally:
        await session.close()


def act(how):
    return "act", {"how": how}


def acting(how_of_task):
    """Each task makes one call, and then gets the right answer."""
    return lambda n, rest: str(n) if rest else act(how_of_task.get(n, "work"))


def results(rollout):
    return [each["content"] for each in rollout["messages"] if each["role"] == "tool"]


def by_task(run):
    return {int(each["messages"][0]["content"]): each for each in run.rollouts("eval")}


def test_every_page_of_tools_is_offered_beside_python_tools_by_one_server_for_the_run(project):
    project.write("tools.py", "def own(a: int):\n    return -a")
    script = [("own", {"a": 2}), act("daemon")]
    named = {"name": "other", "data": str(write_lines(project.folder / "set.jsonl", [{"prompt": "7", "answer": 7}]))}  # fmt: skip
    run = project.evaluate(
        lambda n, rest: script[len(rest) // 2] if len(rest) < 4 else str(n),
        *project.using(project.table()),
        f"environment.tools=['{project.folder}/tools.py:own']",
        f"evaluation.sets={inline([named])}",
        tasks=2,
    )
    rollouts = run.rollouts("eval")
    assert len(rollouts) == 3
    for rollout in rollouts:
        offered = {each["function"]["name"]: each["function"] for each in rollout["tools"]}
        assert list(offered) == ["own", *mcp_server.NAMES]
        assert (results(rollout), rollout["grade"]["reward"]) == (["-2", "done"], 1)
    spot = mcp_server.SPOT | {"description": "Where."}
    assert offered["move"]["parameters"] == {"type": "object", "properties": {"to": spot}}
    assert project.starts == 1
    assert str(project.folder / "server.py") in run.record["data_hashes"]
    assert rlrun("regrade", run.path, "--eval", "dataset").exit_code == 0
    assert project.starts == 1


def test_an_episodes_own_server_has_its_own_state_and_its_stderr_is_saved(project, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "passed-9876543210")
    script = [("count", {}), ("count", {}), act("work")]
    server = project.table(scope="episode", max_episodes=2, pass_env=["SEARCH_KEY"])
    alive = []

    def say(number, rest):
        alive.append(running_in(project.folder).count(COMMAND))
        return script[len(rest) // 2] if len(rest) < 6 else str(number)

    run = project.evaluate(say, *project.using(server), tasks=3)
    assert [results(each) for each in run.rollouts("eval")] == [["1", "2", "done"]] * 3
    assert {each["stderr"] for each in run.rollouts("eval")} == {"asked to work [SEARCH_KEY]"}
    assert 1 <= max(alive) <= 2


def test_only_the_secrets_that_the_config_names_reach_a_server(project, monkeypatch):
    variables = {"OPENAI_API_KEY": "real-0123456789", "SEARCH_KEY": "passed-9876543210", "LEVEL": "3"}  # fmt: skip
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    server = project.table(pass_env=["SEARCH_KEY"], env={"MODE": "a b"})
    calls = [("variable", {"name": name}) for name in (*variables, "MODE")]
    assert project.play(server, *calls) == ["unset", "passed-9876543210", "3", "a b"]


def test_errors_stray_output_and_huge_results_leave_the_server_usable(project):
    malformed = "echo", {"content": "no list"}
    calls = act("refuse"), act("reject"), act("print"), malformed, act("flood"), ("cuont",)
    refused, rejected, printed, unread, flood, unknown = project.play(project.table(), *calls)
    assert (refused, rejected, printed) == ("Error: no such table", "Error: too many", "done")
    assert unread.startswith("Error: ValidationError")
    assert flood == "x" * 100_000 + "\n[cut off: the result has 2,000,000 characters]"
    assert unknown == "Error: there is no tool `cuont`; did you mean `count`?"
    assert project.starts == 1


def test_a_tool_that_refuses_every_call_does_not_stop_the_run(project):
    say = acting(dict.fromkeys(range(5), "refuse"))
    run = project.evaluate(say, *project.using(project.table()), tasks=5)
    for rollout in run.rollouts("eval"):
        assert (results(rollout), rollout["grade"]["reward"]) == (["Error: no such table"], 1)
        assert "asked to refuse" in rollout["turns"][0]["info"]["tool_exceptions"][0]["traceback"]


TEXT, IMAGE = {"type": "text", "text": "a"}, {"type": "image", "data": "AAAA", "mimeType": "image/png"}  # fmt: skip


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ({"content": [TEXT, TEXT], "structuredContent": {"result": "a"}}, "a\na"),
        ({"content": [], "structuredContent": {"é": None}}, '{"é": null}'),
        ({"content": [TEXT, IMAGE]}, "a\n[image (image/png), which cannot be shown]"),
        ({"content": [{"type": "resource", "resource": {"uri": "x:1", "text": "b"}}]}, "b"),
        ({"content": [{"type": "resource", "resource": {"uri": "x:1", "blob": "AAAA"}}]}, "[resource (binary), which cannot be shown]"),
        ({"content": [{"type": "resource_link", "uri": "x:1", "name": "log"}]}, "[link to log: x:1]"),
        ({"content": []}, ""),
    ],
)  # fmt: skip
def test_a_result_becomes_text(result, shown):
    assert result_text(result) == shown


def test_a_reference_is_inlined_unless_that_is_impossible_or_explodes():
    def schema(reference, **definitions):
        return {"properties": {"a": {"type": "string"}, "b": {"$ref": reference}}, "$defs": definitions}  # fmt: skip

    inlined = with_references_inlined(schema("#/properties/a"))
    assert inlined == {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    for kept in (
        schema("#/$defs/tree", tree={"items": {"$ref": "#/$defs/tree"}}),
        schema("#/$defs/missing"),
        schema("other.json"),
        schema("#/$defs/d0", **doubling, d40={}),
    ):
        assert with_references_inlined(kept) == kept


def test_names_that_clash_need_a_prefix_or_a_choice(project):
    other = project.table(env={"MODE": "other"})
    assert "has a tool `act`, and so has the MCP server" in project.refusal(project.table(), other)
    assert "and so has `tools`" in project.refusal(other, tools=[{"name": "count"}])
    assert "no tool `cuont`; did you mean `count`?" in project.refusal(other | {"tools": ["cuont"]})
    chosen = other | {"tools": ["variable"], "prefix": "b_"}
    said = project.play(chosen, ("b_variable", {"name": "MODE"}), ("variable",))
    assert said == ["other", "Error: there is no tool `variable`; did you mean `b_variable`?"]


@pytest.mark.parametrize("scope", ["run", "episode"])
def test_a_reply_that_kills_the_server_scores_lowest_and_harms_no_other(project, scope):
    run = project.evaluate(acting({0: "exit"}), *project.using(project.table(scope=scope)), tasks=3)
    grades = {number: each["grade"] for number, each in by_task(run).items()}
    assert [(grades[n]["status"], grades[n]["reward"]) for n in range(3)] == [("failed", 0), ("ok", 1), ("ok", 1)]  # fmt: skip
    last_lines = grades[0]["detail"].partition("has exited. Its last lines:\n")[2]
    assert "asked to exit" in last_lines  # a shared server may have served the others first


def test_a_tool_that_only_ever_kills_its_server_is_the_replys_fault_if_another_works(project):
    def say(number, rest):
        return str(number) if rest else act("exit") if number else ("count", {})

    run = project.evaluate(say, *project.using(project.table()), tasks=2)
    assert [by_task(run)[n]["grade"]["status"] for n in range(2)] == ["ok", "failed"]
    everyone = acting(dict.fromkeys(range(2), "exit"))
    broken = project.evaluate(everyone, *project.using(project.table()), tasks=2, expect=1)
    assert "the tool `act` has failed" in broken.result.output


@pytest.mark.parametrize("scope", ["run", "episode"])
def test_a_server_that_dies_by_itself_costs_no_reward(project, scope):
    servers = project.using(project.table(scope=scope))
    run = project.evaluate(acting({1: "exit_once"}), *servers, tasks=2)
    assert [each["grade"]["reward"] for each in run.rollouts("eval")] == [1, 1]
    assert (project.folder / "exited").exists()


@pytest.mark.parametrize(
    ("how", "outcome"),
    [("exit", "act"), ("block", "Error: the call gave no result within 2 s, and was stopped")],
)
def test_calls_that_are_under_way_beside_a_fatal_one_are_repeated(project, how, outcome):
    async def playing():
        async with project.environment(project.table()) as own, episode(own, 2) as call:
            calls = (call(*act(each)) for each in (how, "work", "work"))
            return await asyncio.gather(*calls, return_exceptions=True)

    assert list(map(str, asyncio.run(playing()))) == [outcome, "done", "done"]
    assert project.starts == 3


def test_an_own_server_that_hangs_ends_the_episode(project):
    with pytest.raises(ToolUnavailableError) as raised:
        project.play(project.table(scope="episode"), act("block"), timeout_s=0.1)
    assert "has stopped answering" in str(raised.value.__cause__)


def test_a_server_that_still_answers_is_restarted_only_after_many_timeouts(project):
    async def playing():
        async with project.environment(project.table()) as own, episode(own, 2) as call:
            first = await call("count")
            slow = await asyncio.gather(*(call(*act("ignore")) for _ in range(MAX_ABANDONED_CALLS)))
            return first, set(slow), project.starts, await call("count")

    told = {"Error: the call gave no result within 2 s, and was stopped"}
    assert asyncio.run(playing()) == ("1", told, 1, "1")


def test_a_server_that_does_not_come_back_stops_the_run(project):
    async def playing():
        async with project.environment(project.table()) as own, episode(own) as call:
            project.write("server.py", "raise SystemExit('the database is gone')")
            await call(*act("exit"))

    with pytest.raises(RunError, match=r"(?s)did not come back.*the database is gone"):
        asyncio.run(playing())


def test_a_server_is_answered_while_a_forward_pass_holds_the_loop(project):
    async def playing():
        async with project.environment(project.table()) as own, episode(own, 1) as call:
            pending = asyncio.create_task(call(*act("ping")))
            await asyncio.sleep(0)
            eventually((project.folder / "pinged").exists)
            time.sleep(1.1)  # noqa: ASYNC251 (past the call's time limit)
            return await pending

    assert asyncio.run(playing()) == "done"


def test_preflight_says_why_a_server_does_not_start(project, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "passed-9876543210")
    project.write("server.py", "import os; raise SystemExit('bad key ' + os.environ['SEARCH_KEY'])")
    servers = project.using(project.table(pass_env=["SEARCH_KEY"]))
    run = project.evaluate(acting({}), *servers, expect=2)
    assert "bad key [SEARCH_KEY]" in run.result.output
    project.write("server.py", "import sys; sys.stdin.read()")
    assert "no answer within `start_timeout_s` (0.1)" in project.refusal(project.table(start_timeout_s=0.1))  # fmt: skip
    assert "no program `no-such-server`" in project.refusal({"command": ["no-such-server"]})
    assert "variable UNSET_KEY is not set" in project.refusal(project.table(pass_env=["UNSET_KEY"]))
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert "pip install '.[mcp]'" in project.refusal(project.table())


def over_http(statuses):
    """Its calls of tools get these statuses first."""

    def answer(request):
        if not isinstance(request.body, dict):
            return Reply(405)
        if request.body.get("method") == "tools/call" and statuses:
            return Reply(statuses.pop(0))
        if not (reply := mcp_server.answer(request.body)):
            return Reply(202, b"")
        event = json.dumps({"jsonrpc": "2.0", "id": request.body["id"]} | reply)
        return Reply(200, f"data: {event}\n\n".encode(), {"Content-Type": "text/event-stream"})

    return Loopback(answer)


@pytest.mark.skipif(version("mcp").startswith("2.0."), reason="it cannot read so long an event")
def test_a_huge_result_from_a_url_is_cut_off(project):
    with over_http([]) as remote:
        (flood,) = project.play({"url": remote.url}, act("flood"))
    assert flood.endswith("2,000,000 characters]")


def test_a_url_gets_its_headers_and_its_failures_are_not_shown_to_the_model(project, monkeypatch):
    monkeypatch.setenv("BEARER", "bearer-0123456789")
    monkeypatch.setenv("TEAM", "team-0123456789")
    keys = {"api_key_env": "BEARER", "header_env": {"X-Team": "TEAM"}, "headers": {"X-Mode": "a"}}
    with over_http(statuses := [503]) as remote:
        server = keys | {"url": f"{remote.url}/mcp"}
        assert project.play(server, act("work")) == ["done"]
        statuses += [500, 500]
        with pytest.raises(ToolUnavailableError) as raised:
            project.play(server, act("work"))
    assert str(raised.value.__cause__) == f"the MCP server at {remote.url}/mcp answers 500"
    sent = {name.lower(): value for name, value in remote.requests[-1].headers.items()}
    assert [sent[name] for name in ("authorization", "x-team", "x-mode")] == ["Bearer bearer-0123456789", "team-0123456789", "a"]  # fmt: skip


@pytest.mark.parametrize(("status", "advice"), [(401, "check the key"), (404, "check the URL"), (503, "even after a wait")])  # fmt: skip
def test_preflight_says_why_a_url_does_not_work(project, status, advice):
    with Loopback(lambda _: Reply(status)) as remote:
        refusal = project.refusal({"url": f"{remote.url}/mcp?session=9", "start_timeout_s": 0.5})
    assert f"{remote.url}/mcp " in refusal
    assert advice in refusal or "no answer within" in refusal


@pytest.mark.parametrize(
    ("server", "key", "words"),
    [
        ("{command = ['python', 'sever.py']}", ".command", "did you mean `server.py`?"),
        ("{command = 'python server.py'}", ".command", "must be a list"),
        ("{command = ['a'], args = ['b']}", "", "put them in `command`"),
        ("{command = ['a'], url = 'http://localhost'}", "", "has both"),
        ("{url = 'localhost:80', api_key_env = 'KEY'}", ".url", "is not a URL"),
        ("{command = ['a'], scop = 'run'}", ".scop", "did you mean `scope`?"),
        ("{scope = 'run'}", "", "needs a `command`"),
        ("'server.py'", "", "must be a table"),
        ("{command = ['a'], scope = 'episodes'}", ".scope", "did you mean `episode`?"),
        ("{command = ['a'], files = ['lost.db']}", ".files.0", "there is no file"),
        ("{url = 'http://localhost', headers = {Authorization = 'Bearer a'}}", ".headers", "`header_env`"),
    ],
)  # fmt: skip
def test_validate_finds_a_mistake_in_a_servers_table(project, server, key, words):
    config = project.write("own.toml", f'extends = "config.toml"\n[environment]\nmcp = [{server}]')
    fault = only_fault(config, "model.base='org/model'")
    assert fault.startswith(f"error: environment.mcp.0{key}: ")
    assert words in fault


def test_a_command_is_relative_to_its_config_and_doctor_starts_it_but_validate_does_not(project):
    table = '[environment]\nmcp = [{ command = ["python", "server.py"] }]'
    config = project.write("own.toml", f'extends = "config.toml"\n{table}')
    assert faults(config, "model.base='org/model'") == []
    assert not (project.folder / "starts").exists()
    project.write("server.py", "raise SystemExit('no database')")
    assert "no database" in rlrun("doctor", config).output


@pytest.mark.slow
def test_a_server_that_refuses_the_handshake_is_reached_without_it(project):
    source = """
        import json, sys
        from mcp.server.mcpserver import MCPServer

        def double(n: int) -> int:
            return 2 * n

        refusal = {"code": -32022, "message": "Unsupported protocol version"}
        print(json.dumps({"jsonrpc": "2.0", "id": json.loads(input())["id"], "error": refusal}), flush=True)
        server = MCPServer("stateless")
        server.add_tool(double)
        server.run()
    """
    project.write("server.py", source)
    server = project.table(command=["python", "server.py"], start_timeout_s=120)
    assert project.play(server, ("double", {"n": 4})) == ["8"]
