import json
import threading
import tomllib

import pytest
import tomli_w
import torch
from transformers import AutoModelForCausalLM

from orchestrator.openai_api import client
from tests import tiny
from tests.loopback import Loopback, Reply
from tests.project import rlrun, write_lines
from tests.staged_runs import LORA, outcome, staged, stopped
from tests.teachers import echo_server, rlrun_server, save_teacher, teacher_model

UNGRADED = ("environment.graders=[]", "rollout.group_size=1", "rollout.prompts_per_step=4")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


def distill(teacher, keys=""):
    given = teacher if str(teacher).startswith("{") else f"'{teacher}'"
    return f"stages=[{{kind='distill', teacher={given}{keys}}}]"


def validate(project, *overrides):
    return rlrun("validate", project.config, *(f"--set={each}" for each in overrides))


def kl_of(rollouts, student, teacher):
    student, teacher = (AutoModelForCausalLM.from_pretrained(f).eval() for f in (student, teacher))
    ids = [
        (s["prompt_token_ids"], s["response_token_ids"]) for r in rollouts for s in r["segments"]
    ]
    ratios = [tiny.plain_logprobs(student, *s) - tiny.plain_logprobs(teacher, *s) for s in ids]
    return torch.cat(ratios).mean().item()


def test_a_student_learns_from_prompts_alone(project, teacher):
    write_lines(project.folder / "train.jsonl", ({"prompt": f"{n} x"} for n in range(100, 300)))
    settings = tomllib.loads(project.config.read_text())
    del settings["environment"]["graders"]
    project.config.write_text(tomli_w.dumps(settings))
    run = project.run(
        distill(teacher),
        "rollout={group_size=1, prompts_per_step=16, max_new_tokens=4}",
        "training={steps=8, learning_rate=1e-2}",
        "evaluation.instances=32",
    )
    first = run.rollouts("train/distill")[:16]
    assert run.metrics[0]["teacher_kl"] == pytest.approx(kl_of(first, project.model, teacher), 1e-4)
    assert {(m["reward_mean"], m["no_signal_rate"]) for m in run.metrics} == {(None, 0)}
    assert (run.summary["verdict"], run.summary["findings"]) == ("better", [])
    for report in (run.result.output, *(f.read_text() for f in run.path.glob("report.*"))):
        assert "teacher kl" in report.lower()


def test_a_curriculum_reports_no_reward_without_graders(project, teacher):
    curriculum = ("rollout.curriculum=true", "rollout.group_size=2", "training.steps=1")
    (line,) = project.run(distill(teacher), *UNGRADED, *curriculum).metrics
    assert line["reward_mean"] is line["unbiased_reward_mean"] is None


def test_a_student_that_only_learns_to_stop_at_once_is_not_called_better(project):
    brief = teacher_model("phi")
    brief.lm_head.bias.data[tiny.EOS] = 8
    brief.save_pretrained(project.folder / "teacher")
    tiny.tokenizer().save_pretrained(project.folder / "teacher")
    run = project.run(
        distill(project.folder / "teacher"),
        *UNGRADED,
        "rollout.prompts_per_step=32",
        "training={steps=8, learning_rate=2e-2}",
        "evaluation.instances=24",
    )
    assert run.summary["verdict"] == "mixed"
    assert "much shorter" in (run.path / "report.md").read_text()


def test_rewards_are_added_unless_they_are_only_measured(project, teacher):
    def advantages(keys):
        run = project.run(distill(teacher, keys), "training.steps=1")
        assert run.summary["improvement"]["set"] == "dataset"
        return torch.tensor([each["advantage"] for each in run.rollouts("train/distill")])

    rl = project.run("training.steps=1", "stages=[{kind='rl', name='distill'}]")
    rewards = [each["advantage"] for each in rl.rollouts("train")]
    alone, added = advantages(", use_rewards=false"), advantages(", teacher_coef=0.25")
    assert any(rewards)
    torch.testing.assert_close(added, 0.25 * alone + torch.tensor(rewards))


def test_rlrun_serve_gives_the_numbers_of_the_local_teacher(project, teacher, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "sk-a-long-secret-value")
    local = project.run(distill(teacher), *UNGRADED)
    with rlrun_server(teacher, "TEACHER_KEY") as url:
        remote = project.run(distill(f"{{url='{url}', api_key_env='TEACHER_KEY'}}"), *UNGRADED)
    for key in ("teacher_kl", "grad_norm"):
        assert [m[key] for m in remote.metrics] == pytest.approx(
            [m[key] for m in local.metrics], 1e-3
        )
    assert tomllib.loads((remote.path / "config.toml").read_text())["stages"][0]["teacher"]["model"]
    files = (each for each in remote.path.rglob("*") if each.is_file())
    assert not any(b"secret-value" in each.read_bytes() for each in files)


def test_an_outage_stops_the_run_and_it_resumes_to_the_same_weights(project, monkeypatch):
    monkeypatch.setattr(client, "FIRST_DELAY_S", 0)
    answer, metrics = echo_server(teacher_model()), project.folder / "run-2/metrics.jsonl"
    is_mended = threading.Event()

    def down_after_a_step(request):
        is_down = metrics.exists() and metrics.read_text() and not is_mended.is_set()
        return Reply(503) if is_down else answer(request)

    with Loopback(down_after_a_step) as server:
        settings = distill(f"{{url='{server.url}', outage_timeout_s=0}}"), *UNGRADED
        whole, broken = project.run(*settings), project.run(*settings, expect=1)
        assert "the teacher cannot score" in broken.result.output
        assert len(broken.metrics) == 1
        is_mended.set()
        broken.resume()
    assert outcome(broken) == outcome(whole)


@pytest.mark.slow
def test_an_earlier_stage_teaches_a_lora_student_and_a_resume_is_exact(project):
    settings = (
        staged(
            project,
            "kind='sft', DEMOS",
            "kind='rl'",
            "kind='distill', teacher='stage:sft', training={steps=3}",
        ),
        "model.lora.rank=4",
        "training.checkpoint_every=1",
        "algorithm.kl_coef=0.1",
    )
    whole, broken = project.run(*settings), stopped(project, "distill", 2, *settings)
    broken.resume()
    assert outcome(broken) == outcome(whole)
    first = whole.rollouts("train/distill")[:8]
    (line,) = (m for m in whole.metrics if (m["stage"], m["step"]) == ("distill", 1))
    stages = whole.path / "stages"
    assert line["teacher_kl"] == pytest.approx(
        kl_of(first, stages / "rl", stages / "sft"), abs=1e-4
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 40}, "has another vocabulary: id 40 is '8' to the student"),
        ({"max_position_embeddings": 8}, "set rollout.max_total_tokens to 8 or less"),
    ],
)
def test_an_unfit_teacher_is_refused_before_any_weights_load(project, changes, message):
    folder = save_teacher(project.folder / "teacher", **changes)
    (folder / "model.safetensors").write_bytes(b"")
    run = project.run(distill(folder), expect=2)
    assert "stages.0.teacher" in run.result.output
    assert message in " ".join(run.result.output.split())
    assert not list(run.path.glob("rollouts/**/*.jsonl"))


def test_the_plan_counts_a_local_teacher_beside_a_lora_student(project):
    def weights(teacher):
        result = rlrun(
            "plan", project.config, "--json", f"--set={distill(teacher)}", f"--set={LORA[0]}"
        )
        return json.loads(result.stdout)["peak_memory_bytes"]

    large = save_teacher(project.folder / "teacher", hidden_size=512)
    size = (large / "model.safetensors").stat().st_size
    assert weights(large) - weights("http://localhost:1") >= 0.9 * size


def test_a_held_out_prompt_without_graders_is_checked_at_preflight(project, teacher):
    held_out = write_lines(project.folder / "eval.jsonl", [{"prompt": "x" * 300}])
    run = project.run(distill(teacher), *UNGRADED, f"environment.eval='{held_out}'", expect=2)
    assert "eval.jsonl:1: the prompt has" in run.result.output


@pytest.mark.parametrize(
    ("stages", "overrides", "code", "message"),
    [
        ("[]", UNGRADED[:1], 2, "environment.graders: is required"),
        ("[{kind='distill', TEACHER}, {kind='rl'}]", UNGRADED[:1], 2, "graders: is required"),
        ("[{kind='distill', TEACHER}]", UNGRADED[1:], 2, "set this stage's use_rewards = false"),
        ("[{kind='distill'}]", (), 2, "stages.0.teacher: is required"),
        ("[{kind='distill', teacher=3}]", (), 2, "stages.0.teacher"),
        ("[{kind='distill', teacher='./missing'}]", (), 2, "no such folder"),
        ("[{kind='distill', teacher='stage:later'}]", (), 2, "later"),
        ("[{kind='distill', teacher='http://me:pw@localhost'}]", (), 2, "contains a password"),
        ("[{kind='distill', teacher={url='http://localhost', dtype='float32'}}]", (), 2, "dtype"),
        (
            "[{kind='distill', TEACHER}]",
            (*UNGRADED, "algorithm={kl_coef=0.1, kl_in='reward'}"),
            2,
            "no reward to subtract the KL from",
        ),
        (
            "[{kind='distill', TEACHER}]",
            (*UNGRADED, "algorithm.advantage=centered"),
            0,
            "algorithm.advantage: has no effect on this stage",
        ),
    ],
)
def test_validation_names_the_cause(project, teacher, stages, overrides, code, message):
    stages = stages.replace("TEACHER", f"teacher='{teacher}'")
    result = validate(project, f"stages={stages}", *overrides)
    assert result.exit_code == code, result.output
    assert message in " ".join(result.output.split())
