"""What a run records and shows of its rollouts, beside the rollouts themselves."""

import json
import re
from collections import Counter, defaultdict
from statistics import fmean

import pytest

from tests import tiny
from tests.project import Project, write_lines
from tests.stages.test_multi_turn_runs import TOOLS, agent


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Some replies end and some are cut off, some grades fail, and only x tasks have signal."""
    folder = tmp_path_factory.mktemp("mixed")
    project = Project(folder, tiny.save_agent(folder / "model", words=("a", "b")))
    project.reward("""
        code = sum(map(ord, completion))
        if code % 9 == 1:
            raise KeyError("no such mark")
        if code % 9 == 2:
            raise ConnectionRefusedError(111, "Connection refused")
        return code % 3 if task["answer"] == "x" else -0.5
    """)
    marks = f"{{kind='python', function='{folder}/rewards.py:score'}}"
    return project.run(
        f"environment.graders=[{marks}, {{kind='length', max=9, weight=0.5}}]",
        "rollout={prompts_per_step=8, group_size=8, max_new_tokens=4}",
    )


def test_a_rollout_is_saved_with_its_text_each_part_of_its_reward_and_its_error(mixed):
    rollouts = mixed.rollouts("train")
    assert len(rollouts) == 2 * 64
    assert {r["grade"]["status"] for r in rollouts} == {"ok", "failed", "error"}
    for rollout in rollouts + mixed.rollouts("eval"):
        (prompt, reply), grade = (m["content"] for m in rollout["messages"]), rollout["grade"]
        assert re.fullmatch(r"\d{3} [xy]", prompt)
        code = sum(map(ord, reply))
        if code % 9 == 1:
            assert (grade["reward"], grade["components"]) == (0, {"score": -0.5, "length": 1})
            assert "no such mark" in grade["detail"]
            assert 'raise KeyError("no such mark")' in grade["traceback"]
        elif code % 9 == 2:
            assert (grade["reward"], grade["components"]) == (None, {"length": 1})
            assert "Connection refused" in grade["detail"]
        else:
            mark = code % 3 if prompt.endswith("x") else -0.5
            assert grade["components"] == {"score": mark, "length": 1}
            assert grade["reward"] == mark + 0.5


def test_a_reply_that_is_cut_off_is_marked_so_whatever_it_scores(mixed):
    seen = set()
    for rollout in mixed.rollouts("train"):
        has_ended = rollout["segments"][0]["response_token_ids"][-1] == tiny.EOS
        reasons = rollout["stop_reason"], rollout["turns"][0]["finish_reason"]
        assert reasons == (("done", "stop") if has_ended else ("length", "length"))
        seen.add((has_ended, rollout["grade"]["components"].get("score")))
    assert seen >= {(True, 0), (True, 1), (False, 0), (False, 1)}


def test_each_step_shows_its_rates_and_gradient_norm_beside_the_reward(mixed):
    for line in mixed.metrics:
        own = [r for r in mixed.rollouts("train") if r["step"] == line["step"]]
        groups = defaultdict(list)
        for rollout in own:
            if rollout["grade"]["reward"] is not None:
                groups[rollout["group"]].append(rollout)
        flat = [g for g in groups.values() if len({r["grade"]["reward"] for r in g}) == 1]
        assert {r["advantage"] for group in flat for r in group} == {0}
        rates = {
            "no signal": (line["no_signal_rate"], len(flat) / 8),
            "truncated": (line["truncated_rate"], fmean(r["stop_reason"] == "length" for r in own)),
            "failed": (line["failure_rate"], fmean(r["grade"]["status"] == "failed" for r in own)),
            "errors": (line["error_rate"], 1 - sum(map(len, groups.values())) / 64),
        }
        shown = re.search(rf"step {line['step']}/2.*", mixed.result.stderr)[0]
        for name, (saved, counted) in rates.items():
            assert 0 < saved == counted < 1
            assert f"{name} {saved:.0%}" in shown
        assert abs(line["loss"]) < 1e-5 < line["grad_norm"]
        assert f"grad norm {line['grad_norm']:.2f}" in shown
        assert float(re.search(r"reward ([\d.]+)", shown)[1]) == pytest.approx(
            line["reward_mean"], abs=0.01
        )


@pytest.mark.parametrize("in_waves", [True, False])
def test_an_evaluation_that_ends_in_a_short_batch_grades_each_row_once(project, in_waves):
    rows = write_lines(project.folder / "test.jsonl", [{"prompt": str(n)} for n in range(11)])
    calls = project.folder / "calls"
    project.reward(f"""
        with open({str(calls)!r}, "a") as file:
            print(task["prompt"], file=file)
        return int(task["prompt"])
    """)
    run = project.run(
        f"environment.eval={rows}",
        "evaluation.instances=",
        "rollout.concurrency=4",
        f"rollout.deterministic={json.dumps(in_waves)}",
        command=("eval",),
    )
    assert Counter(calls.read_text().split()) == {str(n): 1 for n in range(11)}
    assert [(e["n"], e["mean_reward"]) for e in run.summary["evaluations"]] == [(11, 5)]


def test_with_top_p_sampler_and_trainer_take_logprobs_alike(project):
    run = project.run("rollout.top_p=0.5", "rollout.temperature=0.6")
    assert [line["logprob_gap_max"] < 1e-3 for line in run.metrics] == [True, True]
    first = [r for r in run.rollouts("train") if r["step"] == 1]
    tiny.assert_logprobs_reproduce(project.model, first, temperature=0.6)


def test_a_tool_that_floods_the_context_ends_only_its_own_rollout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = agent(tmp_path)
    (tmp_path / "tools.py").write_text("def double(n: int):\n    return 'z' * 9999\n")
    run = project.run(TOOLS, "rollout.max_observation_tokens=9999", "rollout.group_size=8")
    rollouts = run.rollouts("train")
    flooded = [r for r in rollouts if r["messages"][-1]["content"] == "z" * 9999]
    assert 0 < len(flooded) < len(rollouts)
    assert {(r["stop_reason"], r["grade"]["status"]) for r in flooded} == {("length", "ok")}
    assert (run.summary["status"], len(run.metrics)) == ("succeeded", 2)


def test_code_that_exits_with_0_before_the_last_step_fails_the_run(project):
    (project.folder / "mine.py").write_text(
        "import pathlib, sys\n"
        "def f(rewards):\n"
        f"    if any(pathlib.Path({str(project.folder)!r}).glob('run-*/rollouts/train/**/*.jsonl')):\n"
        "        sys.exit(0)\n"
        "    return rewards\n"
    )
    run = project.run(f"algorithm.advantage={project.folder}/mine.py:f", expect=1)
    assert (run.summary["status"], run.summary["steps"]) == ("failed", 1)
    assert not (run.path / "model").exists()
