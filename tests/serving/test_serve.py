import json
import signal
import socket

import openai
import pytest

from orchestrator.serving import serve
from orchestrator.serving.serve import read_serve_target
from orchestrator.validation.runner import config_errors
from tests.model_server import DOUBLE, HELLO, rlrun_serve, save_tool_user
from tests.project import Project, rlrun, write_lines

KEY = "a-test-token"
ENDPOINT = "--set", "topology={engine='openai', url='http://127.0.0.1:1/v1'}"
ASK = {"model": "any", "messages": HELLO, "temperature": 0}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    model = save_tool_user(tmp_path_factory.mktemp("tool-user"))
    with rlrun_serve(model, "--api-key-env", "TOKEN", variables={"TOKEN": KEY}) as (process, url):
        yield url
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[0] == ""
        assert process.returncode == 130


def test_the_official_client_streams_and_uses_tools(url):
    with openai.OpenAI(base_url=url, api_key=KEY) as client:
        completions = client.chat.completions
        pieces = [
            chunk.choices[0].delta.content for chunk in completions.create(**ASK, stream=True)
        ]
        assert list(filter(None, pieces)) == list("Grüß dich!")
        with completions.stream(**ASK, tools=[DOUBLE]) as stream:
            (choice,) = stream.get_final_completion().choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "double")
        assert json.loads(call.function.arguments) == {"a": 21}
        result = {"role": "tool", "tool_call_id": call.id, "content": "42"}
        messages = [*HELLO, choice.message, result]
        reply = completions.create(**ASK | {"messages": messages}, tools=[DOUBLE])
        assert reply.choices[0].message.content == "It is 42."
        assert "tool-user" in client.models.list().data[0].id
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").chat.completions.create(**ASK)


def test_eval_plays_episodes_with_tools_on_the_server(url, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", KEY)
    project = Project(tmp_path, "tool-user")
    project.reward("return float(completion == 'It is 42.')")
    (tmp_path / "tools.py").write_text("def double(a: int) -> int:\n    return 2 * a\n")
    run = project.run(
        f"topology={{engine='openai', url='{url}', api_key_env='TOKEN'}}",
        f"environment.eval={write_lines(tmp_path / 'eval.jsonl', [{'prompt': 'hi'}])}",
        f"environment.tools=['{tmp_path}/tools.py:double']",
        "rollout.max_new_tokens=100",
        "evaluation.instances=1",
        command=("eval",),
    )
    assert run.summary["evaluations"][0]["mean_reward"] == 1


def test_another_endpoint_is_served_until_sigterm(url):
    topology = "engine=openai", f"url={url}", "api_key_env=TOKEN"
    flags = [f"--set=topology.{each}" for each in topology]
    with rlrun_serve("tool-user", *flags, variables={"TOKEN": KEY}) as (process, own_url):
        with openai.OpenAI(base_url=own_url, api_key="none") as client:
            reply = client.chat.completions.create(**ASK, tools=[DOUBLE])
            assert reply.choices[0].message.tool_calls[0].function.arguments == '{"a": 21}'
            process.terminate()
            _, said = process.communicate(timeout=30)
        assert (process.returncode, "Traceback" in said) == (143, False)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [(), ("model.lora={rank=2}",)])
def test_a_run_is_served_with_its_final_weights(project, overrides):
    run = project.run("training.learning_rate=0.1", *overrides)
    rollouts = run.rollouts("eval")
    before, after = (
        [r["messages"][-1]["content"] for r in h] for h in (rollouts[:8], rollouts[8:])
    )
    assert before != after
    (project.folder / "train.jsonl").unlink()
    with rlrun_serve(run.path) as (_, url), openai.OpenAI(base_url=url, api_key="none") as client:
        asks = (ASK | {"messages": each["messages"][:1], "max_tokens": 4} for each in rollouts[8:])
        replies = [client.chat.completions.create(**ask) for ask in asks]
    assert [reply.choices[0].message.content for reply in replies] == after


def test_a_config_needs_only_its_model(tmp_path):
    config = tmp_path / "c.toml"
    config.write_text("[model]\nbase = 'a/b'\n[rollout]\nconcurrency = 3\nmax_staleness = 1\n")
    served = read_serve_target(str(config), ["model.chat_template={{ x }}"], config_errors).config
    assert (served.model.chat_template, served.rollout.concurrency) == ("{{ x }}", 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a/b", "--host", "0.0.0.0"], "needs a token"),
        (["a/b", "--api-key-env", "NO_SUCH_VARIABLE"], "NO_SUCH_VARIABLE is not set"),
        (["a/b", "--api-key-env", "sk-secret"], "not the secret"),
        (["a/b", "--set", "rollout.temperature=0.5"], "a server reads only"),
        (["a/b", "--set", "model.dtyp=float32"], "did you mean `dtype`"),
        (["a/b", "--allow-updates", *ENDPOINT], "needs weights here"),
        (["a/b", "--set", "topology.engine=openai"], "topology.url"),
        (["missing.toml"], "missing.toml"),
    ],
)
def test_a_mistake_is_refused_before_anything_listens(monkeypatch, arguments, words):
    monkeypatch.delattr(serve, "listen")
    result = rlrun("serve", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr
    assert "sk-secret" not in result.stderr


def test_a_taken_port_and_a_missing_model_are_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = rlrun("serve", tmp_path / "none", "--port", taken.getsockname()[1])
    assert (result.exit_code, "choose another --port" in result.stderr) == (2, True)
    result = rlrun("serve", tmp_path / "none", "--port", 0)
    assert (result.exit_code, "no such folder" in result.stderr) == (2, True)
