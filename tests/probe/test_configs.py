"""The probe on configs that it cannot run as they are, and on other kinds of environment."""

import sys

import pytest

from orchestrator.config.run import Config
from orchestrator.planning.plan import Plan
from orchestrator.probe.placement import why_model_cannot_run
from tests.endpoints import bodies, endpoint
from tests.loopback import Reply
from tests.marks import soak
from tests.probe.probing import probe
from tests.project import ROOT, rlrun, write_lines
from tests.scripted import ScriptedProject
from tests.staged_runs import staged

SPLIT = "{type='single_node_split', engine='vllm', gpus_for_inference=4, gpus_for_training=4}"


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize(
    ("overrides", "left_out"),
    [
        soak(["compute={executor='slurm', slurm={partition='long'}}"], "the cluster"),
        soak(["compute.executor=ray"], "the cluster"),
        (["compute={gpu_type='H100', gpu_count=8}", f"topology={SPLIT}", "rollout.max_staleness=1"], "engine, speed and memory"),
        soak(["stages=[{kind='rl', compute={gpu_count=2}}]"], "engine, speed and memory"),
    ],
)  # fmt: skip
def test_this_machine_stands_in_for_a_cluster(project, overrides, left_out):
    found = probe(project.config, *overrides)
    assert found.samples[0]["signal_rate"] > 0.5
    assert any(left_out in each for each in found["not_probed"])


def test_a_placement_that_a_launch_would_refuse_is_refused(project):
    result = rlrun("probe", project.config, "--set=compute.gpu_count=4", f"--set=topology={SPLIT}")
    assert result.exit_code == 2
    assert "the split takes 8 GPUs" in result.stderr


@pytest.mark.soak
def test_a_cpu_does_not_stand_in_for_gpus_with_a_large_model(project, monkeypatch):
    config = Config.model_validate({"model": {"base": "any"}})
    assert "7.0B" in why_model_cannot_run(config, Plan("run", (), parameters=7 * 10**9))
    monkeypatch.setattr("orchestrator.probe.placement.MAX_CPU_PARAMETERS", 100)
    found = probe(project.config, "compute.gpu_count=1")
    assert (found["verdict"], found["rollouts"], found.samples) == ("go", 0, [])
    assert "No reply was sampled" in found["not_probed"][0]


@pytest.mark.soak
def test_a_sweep_is_stopped_only_by_what_all_its_trials_share(project):
    project.reward("return sum(map(ord, completion)) % 2 * (len(completion) > 12)")
    template = project.folder / "sweep.toml.j2"
    template.write_text(
        'extends = "config.toml"\nrollout.max_new_tokens = {{ limit | default(8) }}\n'
        '[sweep.grid]\n"var.limit" = [1, 64]\n'
    )
    found = probe(template)
    assert "mostly_truncated" in found.kinds
    assert (found["verdict"], found["sweep_trial"]) == ("go", "limit=1")
    assert "rollout.max_new_tokens" not in found["suggested"]

    found = probe(project.config, "rollout.max_new_tokens=1", "sweep.seeds=[1, 2]")
    assert "mostly_truncated" in found.faults


@pytest.mark.soak
def test_an_environment_whose_grader_is_still_to_be_trained_is_not_sampled(project):
    pairs = ({"prompt": str(n), "chosen": "x", "rejected": "y"} for n in range(40))
    data = write_lines(project.folder / "pairs.jsonl", pairs)
    stages = staged(project, f"kind='reward_model', data='{data}'", "kind='rl'")
    graders = "environment.graders=[{kind='reward_model', model='stage:reward_model'}]"
    found = probe(project.config, stages, graders)
    assert (found.samples, found.kinds & {"no_signal"}) == ([], set())
    assert any("made by an earlier stage" in each for each in found["not_probed"])


def test_an_endpoint_is_sampled_and_is_not_stopped_for_lack_of_signal(tmp_path):
    project = ScriptedProject(tmp_path)
    project.reward("return float(completion == task['answer'])")
    message = {"choices": [{"message": {"content": "no"}, "finish_reason": "stop"}]}
    with endpoint(lambda _: Reply(body=message)) as server:
        remote = f"topology={{engine='openai', url='{server.url}/v1'}}"
        found = probe(project.config, remote, "training=", "rollout=")
    assert "no_signal" in found.kinds
    assert found["verdict"] == "go"
    assert len(bodies(server)) == found["rollouts"] == 8 * 8 + 8
    assert [each["tasks"] for each in found.samples] == ["training", "held-out"]


@pytest.mark.soak
def test_each_seat_is_compared_with_itself(project):
    nim = ROOT / "configs/self-play/nim.py"
    game = (
        f"environment={{kind='python', factory='{nim}:Nim', seats=['first', 'second'], "
        f"options={{rules='take '}}, opponent={{function='{nim}:random_move'}}}}"
    )
    found = probe(project.config, game)
    assert found.samples[0]["rollouts"] == 2 * 32
    assert found.samples[0]["signal_rate"] > 0
    assert found["evaluations"][0]["samples"] == 2
    assert found.samples[0]["with_room"]["max_new_tokens"] < 64  # the turns share the room


@pytest.mark.soak
def test_an_agent_is_run(project):
    (project.folder / "agent.py").write_text(
        "import json, os, sys, urllib.request as web\n"
        "body = {'messages': [{'role': 'user', 'content': json.load(sys.stdin)['prompt']}], 'model': 'm'}\n"
        "headers = {'Authorization': 'Bearer ' + os.environ['OPENAI_API_KEY'], 'Content-Type': 'application/json'}\n"
        "request = web.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', json.dumps(body).encode(), headers)\n"
        "print(json.load(web.urlopen(request))['choices'][0]['message']['content'])\n"
    )
    command = f"environment.command=['{sys.executable}', '-S', '{project.folder}/agent.py']"
    found = probe(project.config, "environment.kind=agent", command, "rollout.max_new_tokens=200")
    assert found.samples[0]["signal_rate"] > 0.5
    assert found.samples[0]["error_rate"] == 0
