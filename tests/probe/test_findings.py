"""Which faults stop a run, which only warn, and that the suggested settings mend them."""

import pytest

from tests.configs import flags
from tests.loopback import Loopback
from tests.marks import soak
from tests.probe.probing import probe
from tests.project import rlrun, write_lines
from tests.staged_runs import staged

LONG_REPLIES_PAY = "return sum(map(ord, completion)) % 2 * (len(completion) > 12)"


def environments(*rewards):
    """An override for several environments, with the named functions of `rewards.py`."""
    tables = (
        f"{{kind='dataset', name='{name}', train='{{0}}/train.jsonl', "
        f"graders=[{{kind='python', function='{{0}}/rewards.py:{name}'}}]}}"
        for name in rewards
    )
    return f"environment=[{', '.join(tables)}]"


@pytest.mark.soak
def test_a_run_with_signal_goes_although_most_replies_are_cut_off(project):
    found = probe(project.config)
    (sample,) = found.samples
    assert found["verdict"] == "go"
    assert (sample["groups"], sample["rollouts"]) == (8, 32)
    assert sample["signal_rate"] > 0.5
    assert sample["truncated_rate"] > 0.5 > sample["with_room"]["truncated_rate"]
    assert not found.finding("mostly_truncated")["stops"]


@pytest.mark.soak
def test_a_long_run_is_sampled_in_proportion_and_scale_multiplies_that(project):
    (sample,) = probe(project.config, "training.steps=300", options=["--scale=2"]).samples
    assert sample["groups"] == 2 * 0.02 * 300 * 2


@pytest.mark.parametrize(
    ("reward", "advice", "other"),
    [(0, "easier tasks", "harder"), (1, "harder tasks", "easier")],
)
@pytest.mark.soak
def test_a_constant_reward_stops_the_run_with_advice_for_its_level(project, reward, advice, other):
    project.reward(f"return {reward}")
    found = probe(project.config)
    assert "no_signal" in found.faults
    assert advice in found.finding("no_signal")["advice"]
    assert other not in found.finding("no_signal")["advice"]
    assert (found.samples[0]["groups"], found.samples[0]["pass_rate"]) == (32, reward)


@pytest.mark.soak
def test_rare_signal_is_looked_for_beyond_the_floor_and_only_warns(project):
    project.reward("""
        score.calls = getattr(score, "calls", 0) + 1
        return float(score.calls == 200)
    """)
    found = probe(project.config, "training.steps=40")
    assert found.samples[0]["groups"] == 64
    assert "no_signal" in found.kinds - found.faults


@pytest.mark.soak
def test_a_limit_that_cuts_off_every_reply_is_mended_in_the_stage_that_sets_it(project):
    project.reward(LONG_REPLIES_PAY)
    stages = staged(project, "kind='rl', rollout={max_new_tokens=1}")
    given = stages, "evaluation.max_new_tokens=3"
    found = probe(project.config, *given)
    suggested = found.finding("mostly_truncated")["suggested"]
    assert "mostly_truncated" in found.faults
    assert set(suggested) == {"stages.0.rollout.max_new_tokens", "evaluation.max_new_tokens"}
    assert not probe(project.config, *given, *found.pasted).kinds & {
        "mostly_truncated",
        "no_signal",
    }


@pytest.mark.soak
def test_a_limit_that_cuts_off_every_reply_stops_a_run_whose_signal_is_only_luck(project):
    project.reward("""
        score.calls = getattr(score, "calls", 0) + 1
        return float(len(completion) > 12 or score.calls % 32 == 16)
    """)
    found = probe(project.config, "rollout.max_new_tokens=1", "seed=1")
    assert found.samples[0]["truncated_rate"] == 1 > found.samples[0]["signal_rate"] > 0
    assert "mostly_truncated" in found.faults


@pytest.mark.soak
def test_a_suggested_limit_fits_beside_the_longest_prompt(project):
    project.reward(LONG_REPLIES_PAY)
    given = "rollout.max_new_tokens=1", "rollout.max_total_tokens=16"
    found = probe(project.config, *given)
    assert "evaluation.max_new_tokens" not in found["suggested"]
    assert "mostly_truncated" not in probe(project.config, *given, *found.pasted).kinds


@pytest.mark.soak
def test_an_evaluation_that_would_cut_off_most_replies_warns(project):
    found = probe(project.config, "rollout.max_new_tokens=128", "evaluation.max_new_tokens=2")
    assert found.finding("mostly_truncated")["suggested"] == {"evaluation.max_new_tokens": 128}
    assert "mostly_truncated" not in found.faults


@pytest.mark.soak
def test_masking_every_cut_off_reply_leaves_no_signal(project):
    given = "algorithm.mask_truncated=true", "rollout.max_new_tokens=1", "rollout.top_p=0.3"
    assert "mostly_truncated" in probe(project.config, *given).faults


@pytest.mark.soak
def test_a_temperature_that_makes_replies_alike_is_mended(project):
    found = probe(project.config, "rollout.temperature=1e-4")
    assert "no_signal" in found.faults
    assert found.finding("no_signal")["suggested"] == {"rollout.temperature": 1.0}


def test_a_temperature_that_leaves_only_rare_signal_is_the_fault_and_the_rate_is_not(project):
    project.reward("""
        score.calls = getattr(score, "calls", 0) + 1
        return sum(map(ord, completion)) % 7 / 6 + (score.calls == 40)
    """)
    found = probe(project.config, "rollout.temperature=1e-4")
    assert found.samples[0]["signal_rate"] > 0
    assert found.faults == {"no_signal"}
    assert found.finding("no_signal")["suggested"] == {"rollout.temperature": 1.0}


def test_one_environment_without_signal_does_not_stop_a_run_that_learns_from_another(project):
    (project.folder / "rewards.py").write_text(
        "def flat(completion): return 0\ndef varied(completion): return len(completion) % 2"
    )
    found = probe(
        project.config, environments("flat", "varied").replace("{0}", str(project.folder))
    )
    assert [each["name"] for each in found.samples] == ["flat", "varied"]
    assert found.finding("no_signal")["environment"] == "flat"
    assert found["verdict"] == "go"


@pytest.mark.soak
def test_a_critic_learns_from_groups_of_one(project):
    found = probe(project.config, "algorithm.name=ppo", "rollout.group_size=1")
    assert "no_signal" not in found.kinds
    assert found.samples[0]["groups"] == 32


def test_rewards_that_see_a_whole_group_give_signal_but_no_measure(project):
    (project.folder / "rewards.py").write_text(
        "def score(completions, **_):\n    return [float(n == 0) for n, _ in enumerate(completions)]"
    )
    found = probe(project.config, "environment.graders.0.relative=true", "evaluation=")
    assert (found.samples[0]["signal_rate"], found.samples[0]["pass_rate"]) == (1, None)
    assert "no_measure" in found.kinds - found.faults


@pytest.mark.parametrize(
    "body", ["return 1 / 0", soak("return float('nan')"), soak("return 'good'")]
)
def test_a_reward_that_never_gives_a_score_stops_the_run(project, body):
    project.reward(body)
    found = probe(project.config)
    assert "reward_raises" in found.faults
    assert "no_signal" not in found.kinds


@pytest.mark.soak
def test_a_reward_that_raises_on_some_replies_warns_with_its_line(project):
    project.reward("return 1 / (sum(map(ord, completion)) % 3)")
    finding = probe(project.config).finding("reward_raises")
    assert not finding["stops"]
    assert "ZeroDivisionError" in finding["evidence"]
    assert "rewards.py:3" in finding["evidence"]


def test_an_outage_is_an_error_and_no_verdict(project):
    server = Loopback(None)  # it holds its port, and refuses connections
    project.reward(f"import urllib.request\nurllib.request.urlopen('{server.url}')")
    result = rlrun("probe", project.config, "--json")
    server.close()
    assert (result.exit_code, result.stdout) == (1, "")
    assert "no verdict" in result.stderr


@pytest.mark.soak
def test_rl_after_sft_is_not_stopped_for_what_the_base_model_cannot_do(project):
    project.reward("return 0")
    found = probe(project.config, staged(project, "kind='sft', DEMOS", "kind='rl'"))
    assert not found.kinds & {"no_signal", "mostly_truncated"}
    assert any("base model stood in" in each for each in found["not_probed"])


@pytest.mark.soak
def test_a_limit_below_every_demonstration_warns(project):
    turns = [{"role": "assistant", "content": "x y " * 5}]
    rows = ({"messages": [{"role": "user", "content": str(n)}, *turns]} for n in range(20))
    data = write_lines(project.folder / "long.jsonl", rows)
    found = probe(project.config, staged(project, f"kind='sft', data='{data}'", "kind='rl'"))
    assert found.finding("mostly_truncated")["suggested"] == {"rollout.max_new_tokens": 32}
    assert "mostly_truncated" not in found.faults


@pytest.mark.soak
def test_a_generate_stage_that_would_keep_nothing_stops_the_run(project):
    project.reward("return 0")
    stages = staged(
        project, "kind='generate', tasks=8, keep_cut_off=true", "kind='sft', data='stage:generate'"
    )
    found = probe(project.config, stages)
    assert found.finding("no_signal")["title"] == "No reply to keep"
    assert found["verdict"] == "stop"


def test_the_text_ends_with_the_verdict_the_reasons_and_lines_to_paste(project):
    project.reward(LONG_REPLIES_PAY)
    result = rlrun("probe", project.config, *flags(["rollout.max_new_tokens=1"]))
    figures, _, end = result.stdout.partition("\nstop: ")
    assert result.exit_code == 3
    assert "0% of the groups" in figures
    assert end.index("fault: Mostly truncated") < end.index("\n  --set rollout.max_new_tokens=")
