import sys
from types import SimpleNamespace

import pytest

from orchestrator.stages.resources import Resources
from tests import tiny
from tests.project import write_lines


@pytest.fixture
def refusal(project, monkeypatch):
    monkeypatch.setattr(Resources, "load_model", lambda *_: pytest.fail("weights were loaded"))

    def launch(*overrides):
        run = project.run(*overrides, expect=2)
        assert not run.path.exists()
        return run.result.stderr

    return launch


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("environment.train=gone.jsonl", "there is no file"),
        ("environment.train=grpo.py:splits['train']", "only a plain name may follow the colon"),
        ("environment.prompt={{ question }}", "no row of train.jsonl has a column `question`"),
        ("environment.prompt={{ question", "not valid Jinja"),
        ("environment.graders=[{kind='exact', answer='gold'}]", "has a column `gold`"),
        ("environment.graders=[{kind='regex', pattern='('}]", "is not valid"),
        ("environment.graders.0.function=gone.py:f", "gone.py: no such file"),
        ("algorithm.loss=gone.py:f", "gone.py: no such file"),
        ("model.base=./gone", "no such folder"),
        ("model.base=.", "cannot load the model"),
        ("model.lora.target_modules=['q_proj', 'v_porj']", "did you mean `v_proj`"),
        ("algorithm.loss=math:sqrt", "math:sqrt must take (logprobs, ratio, advantages, config)"),
        ("model.chat_template={{ raise_exception('no system role') }}", "no system role"),
        (
            "rollout.max_prompt_tokens=253",
            "(253) plus max_new_tokens (4) is more than the model's context (256)",
        ),
        ("rollout.max_prompt_tokens=3", "the limit is rollout.max_prompt_tokens (3)"),
        ("rollout.max_total_tokens=999", "more than the model's context"),
        ("evaluation.max_new_tokens=255", "must fit beside it"),
        (
            "environment.graders=[{kind='regex', pattern='(x)', answer='answer'}]",
            "the pattern can never capture the gold answer 'y' in `answer`",
        ),
        ("compute.gpu_type=none-such", "GPU"),
    ],
)
def test_an_error_is_found_before_weights_load(refusal, override, message):
    assert message in refusal(override)


def test_an_overlong_prompt_in_the_last_row_is_found(project, refusal):
    with (project.folder / "train.jsonl").open("a") as file:
        file.write('{"prompt": "%s"}' % ("z" * 300))
    assert "train.jsonl:201: the prompt has 304 tokens" in refusal()


def test_several_invalid_rows_are_reported_together(project, refusal):
    with (project.folder / "train.jsonl").open("a") as file:
        file.writelines('{"prompt": "%s"}\n' % (letter * 300) for letter in "abc")
    assert refusal().count("the prompt has 304 tokens") == 3


def test_a_disk_too_small_for_the_weights_is_refused(refusal, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "1 kB is free" in refusal()


def test_a_missing_extra_is_named(project, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "[data]" in refusal("environment.train={hub='org/rows', split='train'}")


def test_a_model_without_a_tokenizer_is_refused(project, refusal):
    tiny.model("gpt2").save_pretrained(project.folder / "bare")
    assert "cannot load the model" in refusal(f"model.base={project.folder / 'bare'}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.learning_rte=1", "did you mean `learning_rate`"),
        ("rollout.top_k=20", "rollout.top_k: "),
        ("rollout.min_p=0.1", "rollout.min_p: "),
    ],
)
def test_a_key_that_does_not_exist_stops_a_launch(refusal, override, message):
    assert message in refusal(override)


@pytest.mark.parametrize("gold", ["", r"\frac{1}{"])
def test_an_unusable_gold_in_the_last_row_of_a_small_file_stops_a_launch(project, refusal, gold):
    rows = [{"prompt": str(n), "answer": n} for n in range(39)] + [{"prompt": "a", "answer": gold}]
    write_lines(project.folder / "train.jsonl", rows)
    assert "train.jsonl:40" in refusal("environment.graders=[{kind='math'}]")
