"""Against the servers of synth-ai 0.2.17."""

import asyncio
import random

import httpx
import pytest

from orchestrator.errors import InputError
from orchestrator.integrations.synth.config import SynthEnvConfig
from orchestrator.records import ToolCall, Turn
from tests.project import ROOT, Project, Run, rlrun
from tests.soak.synth_peers import KEY, hosted_service, math_app
from tests.tiny import assert_logprobs_reproduce

pytestmark = pytest.mark.soak

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCE = ROOT.parent / "shared/data/synth-toml/rl_from_base_qwen17.toml"
MOVES = ["move_left", "move_right", "move_up", "move_down", "do"]


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("ENVIRONMENT_API_KEY", KEY)


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    with hosted_service(tmp_path_factory.mktemp("hosted")) as url:
        yield url


def assert_sound(run, model, temperature):
    assert run.summary["status"] == "succeeded"
    assert {step["error_rate"] for step in run.metrics} == {0}
    rollouts = run.rollouts("train")
    assert_logprobs_reproduce(model, rollouts[: len(rollouts) // len(run.metrics)], temperature)
    texts = (file for file in run.path.rglob("*.*") if file.suffix != ".safetensors")
    assert not any(KEY[:6].encode() in file.read_bytes() for file in texts if file.is_file())


@pytest.mark.skipif(not SOURCE.exists(), reason="needs synth-ai's example configs")
def test_a_synth_file_trains_on_the_math_app(tmp_path):
    here = [f"model.base={MODEL}", "compute={}", "topology={}"]
    size = ["training.steps=2", "rollout.group_size=4", "rollout.max_new_tokens=64", "evaluation.instances=4"]  # fmt: skip
    with math_app(tmp_path) as url:
        flags = [f"--set={each}" for each in (*here, *size, f"environment.url={url}")]
        result = rlrun("launch", SOURCE, "--run-dir", tmp_path / "run", *flags)
    assert result.exit_code == 0, result.output
    assert_sound(run := Run(tmp_path / "run"), MODEL, temperature=0.2)
    rollouts = run.rollouts("train")
    print([(each["turns"][0]["text"], each["grade"]["reward"]) for each in rollouts])
    assert any(rollout["grade"]["reward"] > -1 for rollout in rollouts), "no call was understood"


def test_the_hosted_service_plays_crafter_as_a_task_app(hosted, tmp_path):
    project = Project(tmp_path, MODEL)
    app = f"kind='synth_task_app', url='{hosted}', env_name='crafter', policy_name='crafter-react'"
    limits = "rollout={max_turns=2, max_new_tokens=24}"
    run = project.run(f"environment={{{app}, eval={{count=2}}}}", limits, command=["eval"])
    assert [rollout["grade"]["status"] for rollout in run.rollouts("eval")] == ["ok", "ok"]


def test_a_run_trains_on_crafter(hosted, tmp_path):
    run = Project(tmp_path, MODEL).run(
        f"environment={{kind='synth_env', url='{hosted}', eval={{count=1}}}}",
        "rollout={prompts_per_step=1, group_size=2, max_turns=2, max_new_tokens=16, snapshots=true}",
        "training.steps=1",
    )
    assert_sound(run, MODEL, temperature=1.0)


def test_crafter_is_played_to_the_end_and_restored_by_replay(hosted):
    rng = random.Random(0)
    calls = [ToolCall("interact_many", {"actions": rng.choices(MOVES, k=8)}) for _ in range(60)]
    turns = [Turn("", 1, "stop", 0, tool_calls=[call]) for call in calls]

    async def play():
        environment = SynthEnvConfig(kind="synth_env", url=hosted).build(None)
        await environment.start()
        first, second = (environment.open(environment.eval_tasks[0], 0, 0) for _ in range(2))
        assert await first.prepare() == await second.prepare()
        outcomes = [await first.advance(turn) for turn in turns[:6]]
        await second.restore(await first.snapshot())
        assert await second.advance(turns[6]) == await first.advance(turns[6])
        for turn in turns[7:]:
            outcomes.append(await first.advance(turn))
            if outcomes[-1].done:
                break
        ids = [session._episode._id for session in (first, second)]
        await asyncio.gather(first.close(), second.close())
        await environment.close()
        return outcomes, ids

    outcomes, ids = asyncio.run(play())
    print(last := outcomes[-1].observations[0]["content"])
    assert outcomes[-1].done
    assert last.startswith("Status: health 0,")
    assert sum(outcome.reward for outcome in outcomes) >= 1
    for env_id in ids:
        assert httpx.post(f"{hosted}/env/terminate", json={"env_id": env_id}).status_code == 404


def test_a_wrong_key_is_named(hosted, monkeypatch):
    async def start():
        environment = SynthEnvConfig(kind="synth_env", url=hosted).build(None)
        try:
            await environment.start()
        finally:
            await environment.close()

    monkeypatch.setenv("ENVIRONMENT_API_KEY", "another")
    with pytest.raises(InputError, match="refuses the key"):
        asyncio.run(start())
