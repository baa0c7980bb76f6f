"""The figures of a stage's held-out rows, in the verdict, the reports, comparisons and trackers."""

import json
import random
from dataclasses import asdict

import pytest

from orchestrator.config.figures import Curve, Figure
from orchestrator.reporting.figures import StageFigures, figures_verdict
from orchestrator.reporting.metrics import NO_ROLLOUTS
from orchestrator.reporting.summary import run_status
from orchestrator.reporting.writer import rebuild_reports
from orchestrator.stages.base import HeldOutRow, Validation
from orchestrator.stages.dpo import DpoStage
from orchestrator.store import files
from orchestrator.tracking.history import RunHistory
from tests.project import rlrun, write_lines
from tests.reporting.synthetic import SyntheticRun

PROMPTS = 40
TIES = [0.5] * PROMPTS
ON_GIVEN = "measured on given replies, not on what the model writes"
KL = Figure("teacher_kl", "Teacher KL", sign=-1, is_goal=True)


def right(count, of=PROMPTS):
    return [float(n < count) for n in range(of)]


def spread(mean):
    return [mean + n % 5 / 50 for n in range(PROMPTS)]


def line(before, after, stage="dpo", prompts=None, trained=()):
    """The only step of a stage. `before` and `after` have each figure's value on each row."""

    def measured(columns, suffix):
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        names = prompts or range(len(rows))
        own = [HeldOutRow(f"p{n}", row, n in trained) for n, row in zip(names, rows, strict=True)]
        return Validation(0.7, own).metrics(suffix)

    step = {"stage": stage, "step": 1, "loss": 0.7, "grad_norm": 1.0, "skipped_updates": 0}
    step |= {"accuracy": 0.75, "margin": 0.25, "step_seconds": 1.0}
    return NO_ROLLOUTS | step | measured(before, "_before") | measured(after, "")


def stage(before, after, figures=DpoStage.figures, **options):
    return StageFigures("dpo", figures, [line(before, after, **options)], 0)


def verdict(*arguments, **options):
    return figures_verdict([stage(*arguments, **options)])["verdict"]


@pytest.mark.parametrize(("count", "expected"), [(34, "better"), (22, "unclear"), (6, "worse")])
def test_accuracy_is_judged_against_the_ties_that_it_starts_from(count, expected):
    assert verdict({"accuracy": TIES}, {"accuracy": right(count)}) == expected


@pytest.mark.parametrize("copies", [1, 6])
def test_chance_is_seldom_taken_for_a_change_even_if_a_prompts_pairs_agree(copies):
    rng, prompts = random.Random(0), list(range(PROMPTS)) * copies
    verdicts = [
        verdict({"accuracy": TIES * copies}, {"accuracy": rng.choices([0, 1], k=PROMPTS) * copies}, prompts=prompts)
        for _ in range(300)
    ]  # fmt: skip
    assert verdicts.count("unclear") >= 0.93 * len(verdicts)


def test_a_wider_margin_alone_is_no_gain():
    before, after = {"accuracy": TIES, "margin": spread(0)}, {"accuracy": right(20), "margin": spread(3)}  # fmt: skip
    assert verdict(before, after) == "unclear"
    assert stage(before, after).results[1]["ci95"][0] > 2


def test_prompts_that_were_trained_on_show_no_gain():
    figures = {"accuracy": TIES}, {"accuracy": right(32)}
    assert verdict(*figures, trained=range(24)) == "unclear"
    assert stage(*figures, trained=range(24)).improvements[0]["n"] == 16
    assert verdict(*figures, trained=range(PROMPTS)) == "unclear"


def test_a_figure_that_is_not_finite_somewhere_is_not_averaged_over_the_rest():
    after = {"teacher_kl": [float("nan"), *spread(1)[1:]]}
    assert verdict({"teacher_kl": spread(2)}, after, [KL]) is None


@pytest.mark.parametrize(("longer", "rule"), [(35, "longer"), (5, "shorter"), (20, None)])
def test_a_rule_of_length_that_does_as_well_is_named(longer, rule):
    lengths = {"longer_accuracy": right(longer), "shorter_accuracy": [1 - n for n in right(longer)]}
    notes = stage({"accuracy": TIES} | lengths, {"accuracy": right(36)} | lengths).notes[1:]
    assert [f"0.875 of always preferring the {rule} reply" in note for note in notes] == [True] * bool(rule)  # fmt: skip


@pytest.mark.parametrize(("after", "expected"), [(80, "better"), (40, "mixed")])
def test_a_figure_that_falls_past_its_tolerance_spoils_a_gain(after, expected):
    figures = KL, Figure("reply_tokens", "Length", tolerance=0.3, warning="Replies got shorter")
    result = figures_verdict([
        stage({"teacher_kl": spread(2), "reply_tokens": spread(100)}, {"teacher_kl": spread(1), "reply_tokens": spread(after)}, figures)
    ])  # fmt: skip
    assert result["verdict"] == expected
    assert ("Replies got shorter" in str(result["verdict_details"]["reasons"])) == (after == 40)


def saved_run(path, *lines, kinds=None, beta=0.1):
    """A run with these steps. `kinds` has what a stage declares, where that is not DPO's."""
    stages = [{"name": each["stage"], "kind": "dpo", "data": "/pairs.jsonl", "beta": beta} for each in lines]  # fmt: skip
    run = SyntheticRun(path, settings={"seed": 0, "model": {"base": "a/b"}, "stages": stages})
    own = {"kind": "dpo", "sets": {}, "produces": "policy"}
    own |= {key: list(map(asdict, getattr(DpoStage, key))) for key in ("curves", "figures")}
    planned = [own | {"name": s["name"]} | (kinds or {}).get(s["name"], {}) for s in stages]
    files.write_json(run.folder.plan, {"jobs": [], "stages": planned})
    write_lines(path / "metrics.jsonl", lines)
    return run.end()


def learned(count=34, stage="dpo"):
    before = {"accuracy": TIES, "margin": spread(0), "chosen_logprob": spread(-1)}
    return line(before, {"accuracy": right(count), "margin": spread(1), "chosen_logprob": spread(-3)}, stage)  # fmt: skip


def test_every_report_has_the_gain_and_the_fall_in_likelihood(tmp_path):
    folder = saved_run(tmp_path / "run", learned()).folder
    printed = " ".join(rlrun("report", folder.path).output.split())
    summary, markdown, page = (f.read_text() for f in (folder.summary, folder.report, folder.page))
    change = json.loads(summary)["improvement"]
    assert (change["metric"], change["before"], change["after"], change["n"]) == ("accuracy", 0.5, 0.85, 40)  # fmt: skip
    assert run_status(folder)["verdict"] == "better"
    for text in (printed, markdown):
        assert f"Better on dpo/validation ({ON_GIVEN}): accuracy 0.500 at step 0, 0.850 at step 1" in text  # fmt: skip
        assert text.count("Even a tiny shift towards the chosen replies") == 1
        assert "margin 0.040 at step 0, 1.040 at step 1" in text
        assert text.count("The chosen replies became less likely") == 1
    assert "| Validation loss | Accuracy | Margin |" in markdown
    assert "| 0.7000 | 75% | 0.250 |" in markdown
    for words in ("The accuracy on dpo/validation went from 0.500", "On 40 held-out prompts", "became less likely", "held out", ON_GIVEN):  # fmt: skip
        assert words in page


@pytest.mark.parametrize(("produces", "expected"), [("policy", "unclear"), ("reward_model", "better")])  # fmt: skip
def test_the_run_is_judged_by_the_stage_that_made_its_model(tmp_path, produces, expected):
    steps = learned(), learned(20, "later")
    summary = rebuild_reports(saved_run(tmp_path, *steps, kinds={"later": {"produces": produces}}).folder)  # fmt: skip
    assert [each["verdict"] for each in (summary, *summary["stages"])] == [expected, "better", "unclear"]  # fmt: skip


def test_an_evaluation_set_decides_where_there_is_one(tmp_path):
    run = SyntheticRun(tmp_path).evaluate(20)
    figures = line({"teacher_kl": spread(2)}, {"teacher_kl": spread(1)}, "rl")
    run.train(value_loss=0.125, **{key: figures[key] for key in ("held_out", "held_out_before")})
    curves = [Curve("value_loss", "Value loss"), Curve("absent", "Never logged")]
    own = {"curves": list(map(asdict, curves)), "figures": [asdict(KL)]}
    files.write_json(run.folder.plan, {"jobs": [], "stages": [run.folder.planned()["stages"][0] | own]})  # fmt: skip
    assert rebuild_reports(run.evaluate(20).end().folder)["verdict"] == "unclear"
    markdown, page = run.folder.report.read_text(), run.folder.page.read_text()
    assert "On rl/validation: teacher KL 2.040 at step 0, 1.040 at step 1" in markdown
    assert "| Loss | Value loss | Gradient norm |" in markdown
    assert ("Value loss" in page, "Never logged" in page + markdown) == (True, False)


def test_runs_are_compared_by_accuracy_but_not_by_margins_of_other_scales(tmp_path):
    runs = [saved_run(tmp_path / f"{beta}", learned(count), beta=beta).path for count, beta in ((22, 0.1), (36, 0.5))]  # fmt: skip
    assert "0.5 is better than 0.1: +0.350 in accuracy on dpo/validation" in rlrun("compare", *runs).output  # fmt: skip
    assert "Margin" in rlrun("compare", *runs, "--format", "html").output
    for metric in ("margin", "validation_loss"):
        assert "measured under another loss" in rlrun("compare", *runs, "--metric", metric).output


def test_trackers_get_the_figures_before_and_after(tmp_path):
    history = RunHistory(saved_run(tmp_path, learned(stage="first"), learned(30)).folder)
    points = history.new_points()
    history.close()
    own = {each.step: each.values for each in points if each.series == "eval/dpo/validation"}
    assert {step: each["eval/dpo/validation/accuracy"] for step, each in own.items()} == {1: 0.5, 2: 0.75}  # fmt: skip
    assert 0.5 < own[2]["eval/dpo/validation/accuracy_ci95_low"] < 0.75
    assert not any("held_out" in key for each in points for key in each.values)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ("", None),
        ('metric = "ranking_accuracy"', None),
        ('metric = "margin"', "measured under another loss"),
        ('metric = "validation_loss"', "measured under another loss"),
        ('metric = "acuracy"', "did you mean `accuracy`?"),
        ('set = "dpi/validation"', "no stage is named `dpi`"),
    ],
)
def test_a_sweep_of_beta_needs_an_objective_that_beta_does_not_scale(tmp_path, objective, message):
    write_lines(tmp_path / "pairs.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}])
    (config := tmp_path / "sweep.toml").write_text(f"""
        model.base = "a/b"
        stages = [{{ kind = "dpo", data = "pairs.jsonl" }}]
        sweep.grid."stages.0.beta" = [0.1, 0.5]
        [sweep.objective]
        {objective}
    """)
    result = rlrun("validate", config)
    assert result.exit_code == (2 if message else 0), result.output
    assert (message or "") in " ".join(result.output.split())
