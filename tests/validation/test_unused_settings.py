"""A key that has no effect in a config gets a warning, and only there."""

import pytest

from tests.configs import MINIMAL, faults, model_folder, write
from tests.project import write_lines

SFT = "kind='sft', data='rows.jsonl'"
DPO = "kind='dpo', data='pairs.jsonl'"
SPLIT = "topology={type='single_node_split', cpu_reference=true}"
APP = "environment={kind='synth_task_app', url='http://localhost:1', train={}}"
OPENENV = "environment={kind='openenv', url='http://localhost:1', connections=4}"
COLLIMATE = "sandbox={backend='collimate', urls=['http://localhost:1'], template='py'}"
REMOTE = "topology={engine='openai', url='http://localhost:1/v1'}"
CODE = "environment={kind='coding', graders=[{kind='unit_tests'}]}"
GAME = "environment={kind='wordle'}"


def stages(*each):
    return f"stages=[{', '.join(f'{{{stage}}}' for stage in each)}]"


@pytest.fixture
def warned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "model")
    turns = (
        [{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": "a"}]
        for n in range(9)
    )
    write_lines(tmp_path / "rows.jsonl", ({"messages": each} for each in turns))
    write_lines(tmp_path / "pairs.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}])
    path = write(tmp_path / "c.toml", MINIMAL.replace("org/model", "./model"))

    def keys(overrides):
        found = [each for each in faults(path, *overrides) if each["severity"] != "note"]
        assert {each["severity"] for each in found} <= {"warning"}, found
        return [each["key"] for each in found if each["key"] != "sandbox.backend"]

    return keys


@pytest.mark.parametrize(
    ("key", "unused", "remedy"),
    [
        ("rollout.temperature", [REMOTE, "rollout.temperature=0.7"], "evaluation.temperature=0.7"),
        (
            "algorithm.importance_cap",
            ["algorithm={importance_cap=5, importance_mask_above=4}"],
            "algorithm.importance_cap=2",
        ),
        ("rollout.top_p", [stages(SFT), "rollout.top_p=0.9"], stages(SFT, "kind='rl'")),
        (
            "training.updates_per_step",
            [stages(SFT), "training.updates_per_step=2"],
            stages(SFT, "kind='rl'"),
        ),
        (
            "stages.0.training.updates_per_step",
            [stages(f"{SFT}, training.updates_per_step=2")],
            stages("kind='rl', training.updates_per_step=2"),
        ),
        (
            "stages.0.rollout.prompts_per_step",
            [stages(f"{SFT}, rollout.prompts_per_step=2")],
            stages(f"{SFT}, rollout.max_new_tokens=2"),
        ),
        (
            "stages.0.rollout.temperature",
            [stages("kind='evaluate', rollout.temperature=0.5")],
            "stages.0.kind=rl",
        ),
        (
            "stages.0.evaluation.every",
            [stages("kind='evaluate', evaluation.every=2")],
            "stages.0.kind=rl",
        ),
        ("stages.0.model.lora", [stages("kind='export', model.lora.rank=2")], "stages.0.kind=rl"),
        (
            "stages.0.compute.ray.wait_s",
            ["compute.executor=ray", stages("kind='rl', compute.ray.wait_s=5")],
            "compute.ray.wait_s=5",
        ),
        (
            "stages.0.rollout.endpoint.url",
            [
                APP,
                "rollout.endpoint.port=81",
                stages("kind='rl', rollout.endpoint.url='http://localhost:2'"),
            ],
            "stages.0.rollout.endpoint.port=82",
        ),
        ("rollout.snapshots", ["rollout.snapshots=true"], GAME),
        (
            "rollout.snapshots",
            ["rollout.snapshots=true", stages("kind='rl'")],
            stages("kind='rl'", f"kind='rl', {GAME}"),
        ),
        (
            "stages.1.rollout.snapshots",
            [stages(f"kind='rl', {GAME}", "kind='rl', rollout.snapshots=true")],
            GAME,
        ),
        ("rollout.endpoint", ["rollout.endpoint.port=81"], APP),
        ("rollout.max_prompt_tokens", [APP, "rollout.max_prompt_tokens=999"], GAME),
        (
            "environment.policy_config.temperature",
            [APP, "environment.policy_config={temperature=0.2, style='a'}"],
            "environment.policy_config.temperature=",
        ),
        (
            "environment.connections",
            [OPENENV, "environment.max_episodes=5"],
            "environment.max_episodes=4",
        ),
        (
            "sandbox.processes",
            ["sandbox={backend='subprocess', processes=9}"],
            "sandbox.backend=local",
        ),
        ("stages.0.simpo_gamma", [stages(f"{DPO}, simpo_gamma=1.0")], "stages.0.loss=simpo"),
        ("topology.cpu_reference", [SPLIT, stages(f"{DPO}, loss='simpo'")], "stages.0.loss=ipo"),
        ("topology.cpu_reference", [SPLIT, stages("kind='rl'")], stages(DPO, "kind='rl'")),
        ("sandbox.api_key_env", [COLLIMATE, "sandbox.api_key_env=KEY"], "sandbox.gateway=true"),
        *(
            (
                f"environment.graders.0.{key}",
                [CODE, f"environment.graders.0.{key}=promt"],
                f"environment.graders.0.{key}=prompt",
            )
            for key in ("entry_point", "starter", "setup")
        ),
        (
            "sweep.objective.set",
            [
                stages(SFT),
                "sweep={seeds=[0], objective={metric='validation_loss', set='arithmetic'}}",
            ],
            "sweep.objective.metric=mean_reward",
        ),
        (
            "sweep.search.random_trials",
            ["sweep.search={method='random', random_trials=2, ranges={seed=[1]}}"],
            "sweep.search.method=tpe",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "=" not in value else "",
)
def test_it_is_warned_of_once_and_not_where_it_is_used(warned, key, unused, remedy):
    assert warned(unused) == [key]
    assert warned([*unused, remedy]) == []
