import asyncio
import json
import re
import tomllib
from pathlib import Path

import pytest

from orchestrator import api
from tests.configs import MINIMAL, write
from tests.project import ROOT, rlrun, write_lines

OLD_RUN = ROOT / "tests/fixtures/format-1"


class Number:
    def tolist(self):
        return 0.25


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return write(tmp_path / "c.toml", MINIMAL, "[training]\nsteps = 7\n")


def test_overrides_keep_their_types_and_their_text(config):
    text = 'a "b"\n= $c'
    overrides = {"name": "12", "tags": {"x.y": text}, "rollout.stop": ("]", text), "training.steps": None, "rollout.top_p": Number()}  # fmt: skip
    settings = api.load(config, overrides).settings
    assert (settings["name"], settings["tags"]) == ("12", {"x.y": text})
    assert (settings["rollout"]["stop"], settings["rollout"]["top_p"]) == (["]", text], 0.25)
    assert settings["training"]["steps"] == 20


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"training.stepz": 1}, "did you mean `steps`"),
        ({"name": object()}, "name: TOML has no way to write"),
        (["training.steps=1"], "overrides are a dict"),
        ({"sweep.seeds": [0, 1]}, "many runs"),
    ],
)
def test_a_mistake_is_an_input_error_that_names_it(config, overrides, message):
    with pytest.raises(api.InputError, match=message):
        api.load(config, overrides)


def test_a_template_takes_variables_and_warnings_are_kept(config):
    source = MINIMAL + "\n[training]\nlearning_rate = {{ rate }}\n"
    experiment = api.load(write(config.with_suffix(".toml.j2"), source), variables={"rate": 0})
    assert "nothing will be learned" in experiment.warnings[0]


def test_the_plan_is_the_commands_wherever_the_caller_has_gone_since(config, monkeypatch):
    write_lines(
        config.parent / "rows.jsonl", [{"prompt": str(n), "answer": "1"} for n in range(40)]
    )
    rows = {"kind": "dataset", "train": Path("rows.jsonl"), "graders": [{"kind": "exact"}]}
    experiment = api.load("c.toml", {"environment": rows})
    same = "environment={kind='dataset', train='rows.jsonl', graders=[{kind='exact'}]}"
    printed = json.loads(rlrun("plan", config, "--json", "--set", same).stdout)
    monkeypatch.chdir("/")
    assert experiment.plan() == printed


def test_a_released_run_folder_is_read(config):
    run = api.read(next(OLD_RUN.rglob("run.json")).parent)
    lines = (run.path / "metrics.jsonl").read_text().splitlines()
    assert run.metrics == list(map(json.loads, lines))
    assert run.settings == tomllib.loads((run.path / "config.toml").read_text())
    assert (run.status, run.summary["steps"]) == ("succeeded", len(lines))
    name = run.summary["evaluations"][0]["set"]
    assert {(r["set"], r["step"]) for r in run.rollouts(set_name=name, step=0)} == {(name, 0)}
    with pytest.raises(api.InputError, match="is not a run folder"):
        api.read(config.parent)


@pytest.mark.slow
def test_the_documented_example_runs_inside_an_event_loop(project, monkeypatch, capsys):
    (example,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/python-api.md").read_text(), re.S
    )
    monkeypatch.chdir(project.folder)
    names = {}

    async def cell():
        exec(example, names)

    asyncio.run(cell())
    run = names["run"]
    assert (run.status, len(names["rewards"]), len(run.metrics)) == ("succeeded", 2, 3)
    assert (run.model / "adapter_model.safetensors").is_file()
    assert run.report.is_file()
    assert "step 3/3" in capsys.readouterr().err
    assert run.resume().status == "succeeded"
    with pytest.raises(api.InputError, match="already holds a run"):
        names["experiment"].launch("runs/first")


@pytest.mark.slow
def test_an_interrupted_wait_stops_the_run_and_a_failure_is_raised(project, monkeypatch):
    def interrupt_at_a_step(line):
        if "step 2/" in line:
            raise KeyboardInterrupt
        return line

    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.api.run.printable", interrupt_at_a_step)
        run = api.load(project.config, {"training.steps": 10**5}).launch(project.folder / "run", wait=False)  # fmt: skip
        with pytest.raises(KeyboardInterrupt):
            run.wait()
    assert run.status == "interrupted"
    assert list((run.path / "checkpoints/rl").iterdir())

    project.reward("raise ValueError('no marks today')")
    with pytest.raises(api.RunError, match="no marks today"):
        api.load(project.config).evaluate(project.folder / "eval")
