import pytest

from orchestrator.config.run import Config, to_toml
from orchestrator.errors import InputError
from orchestrator.validation.runner import load_config
from tests.configs import EXAMPLES, faults, plan, settings

BASE = """
[model]
base = "org/model"
[environment]
kind = "dataset"
train = "train.jsonl"
[[environment.graders]]
kind = "python"
function = "./rewards.py:score"
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "base.toml").write_text(BASE)
    return tmp_path / "base.toml"


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_every_example_plans_and_its_resolved_form_loads_back_equal(example, tmp_path):
    if example.stem == "shapes":
        pytest.importorskip("PIL")  # or `validate` rightly warns
    config = load_config(example)
    assert faults(example) == []
    planned = plan(example)
    stages = config.resolved_stages
    # How many steps an epoch over generated rows takes is unknown until they exist.
    is_open = any("data" in each.spec.needs.outputs for each in stages)
    assert planned["optimizer_steps"] or (is_open and planned["optimizer_steps"] is None)
    assert bool(planned["training_rollouts"]) == any(each.spec.samples_rollouts for each in stages)
    (tmp_path / "resolved.toml").write_text(to_toml(config))
    assert settings(load_config(tmp_path / "resolved.toml")) == settings(config)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "training.learning_rte=1e-5",
            "training.learning_rte: unknown key; did you mean `learning_rate`",
        ),
        ("trainng.steps=1", "trainng: unknown key; did you mean `training`"),
        ("training.group_size=4", "did you mean `rollout.group_size`"),
        ("environment.promt=x", "environment.promt: unknown key; did you mean `prompt`"),
        ("environment.graders.0.wieght=2", "graders.0.wieght: unknown key; did you mean `weight`"),
        ("model.lora={rnk=2}", "model.lora.rnk: unknown key; did you mean `rank`"),
        (
            "environment.kind=datset",
            "environment.kind: `datset` is not known; did you mean `dataset`",
        ),
        (
            "algorithm.name=gpso",
            "algorithm.name: `gpso` is not known as an RL preset; did you mean",
        ),
        ("algorithm.advantage=centred", "did you mean `centered`"),
        (
            "algorithm={name='cispo', clip_high=0.3}",
            "clip_high: has no effect on this loss; set `ratio_cap`",
        ),
        ("algorithm.overlong_penalty.buffer_tokens=999", "more than rollout.max_new_tokens"),
        ("training.steps='20'", 'training.steps: should be a valid integer, not "20"'),
        ("training.steps=true", "training.steps: should be a valid integer"),
        ("training.learning_rate=nan", "training.learning_rate: should be a finite number"),
        ("training.warmup_steps=99", "is more than `steps`"),
        ("training.updates_per_step=5", "5 does not divide the 32 rollouts .* 4 or 2 would"),
        ("training=3", "training: should be a table"),
        ("rollout.group_size=1", "rollout.group_size: must be 2 or more"),
        ("rollout.temperature=0", "rollout.temperature: must be above 0"),
        ("evaluation.instances=0", "evaluation.instances: should be greater than 0"),
        ("evaluation.samples=4", "samples: has no effect at temperature 0"),
        ("evaluation.gate={}", "set `min_reward`"),
        ("evaluation.gate={set='datset', min_reward=1}", "did you mean `dataset`"),
        ("evaluation.sets=[{name='../x', data='d'}]", "sets.0.name: may hold only"),
        ("evaluation.sets=[{name='dataset', data='d'}]", "named `dataset`"),
        ("environment.graders.0.function=score", "must look like"),
        ("environment.graders.1.weight=1", "is a list of 1"),
        ("model.base.x=1", "is a value, not a table"),
        ("model.chat_template=chatml", "neither Jinja source nor a readable file"),
        ("environment.tools=['add']", 'must look like "./file.py:name"'),
        ("environment.kind=wordel", "did you mean `wordle`"),
        ("steps", "write it as section.key=value"),
        ("a." * 40 + "a=1", "at most 32 levels"),
    ],
)
def test_an_error_is_named(path, override, message):
    with pytest.raises(InputError, match=message):
        load_config(path, [override])


def test_several_errors_are_reported_together(path):
    with pytest.raises(InputError) as raised:
        load_config(path, ["rollout.group_size=0", "training.stps=1", "seed=x"])
    assert [each.key for each in raised.value.diagnostics] == [
        "seed",
        "rollout.group_size",
        "training.stps",
    ]


def test_paths_are_relative_to_whatever_names_them(path, tmp_path, monkeypatch):
    (tmp_path / "sub" / "weights").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    child = tmp_path / "sub" / "child.toml"
    child.write_text(
        'extends = "../base.toml"\nmodel.base = "weights"\nenvironment.eval = "e.jsonl"'
    )
    monkeypatch.chdir(tmp_path / "elsewhere")
    config = load_config(child, ["evaluation.sets=[{name='s', data='s.jsonl'}]"])
    (environment,) = config.environment
    assert config.name == "child"
    assert config.model.base == str(tmp_path / "sub" / "weights")
    assert environment.train == str(tmp_path / "train.jsonl")
    assert environment.eval == str(tmp_path / "sub" / "e.jsonl")
    assert environment.graders[0].function == f"{tmp_path}/rewards.py:score"
    assert config.evaluation.sets[0].data == str(tmp_path / "elsewhere" / "s.jsonl")


def test_a_chat_template_may_be_a_file(path):
    path.with_name("chat.jinja").write_text("{{ messages }}")
    path.write_text(BASE.replace("[model]", '[model]\nchat_template = "chat.jinja"'))
    assert load_config(path).model.chat_template == "{{ messages }}"


def test_a_table_of_another_kind_replaces_the_one_extended(path):
    child = path.with_name("child.toml")
    child.write_text('extends = "base.toml"\nenvironment.kind = "arithmetic"')
    assert load_config(child).environment[0].graders[0].kind == "math"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "base.toml"', "goes in a circle"),
        ('extends = "gone.toml"', "there is no file"),
        ("extends = 3", "path of one file"),
        ("[model", "not valid TOML.*"),
        ("", "model: is required"),
        ("a = " + "[" * 5000 + "]" * 5000, "at most 32 levels"),
        ("#" * 1_000_001, "at most 1,000,000 characters"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused(path, text, message):
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(path, encoding):
    expected = load_config(path)
    path.write_bytes(BASE.replace("\n", "\r\n").encode(encoding))
    assert load_config(path) == expected


def test_an_override_is_toml_or_else_text(path):
    overrides = ["tags.a=1e-5", "tags.b=x=y z", 'tags."c.d"=true', "tags.e=1\nseed=5"]
    config = load_config(path, overrides)
    assert config.tags == {"a": 1e-5, "b": "x=y z", "c.d": True, "e": "1\nseed=5"}


def test_an_override_without_a_value_removes_the_key(path):
    overrides = ["model.lora.rank=4", "tags.a=1", "model.lora=", "tags.a=", "evaluation.gate.set="]
    assert load_config(path, overrides) == load_config(path)


def test_a_preset_fills_in_only_what_is_left_out(path):
    gspo = load_config(path, ["algorithm.name=gspo", "algorithm.clip_high=0.01"])
    assert (gspo.algorithm.clip_low, gspo.algorithm.clip_high) == (3e-4, 0.01)
    assert gspo.training.updates_per_step == 4
    once = load_config(path, ["algorithm.name=gspo", "training.updates_per_step=1"])
    assert once.training.updates_per_step == 1


def test_a_resolved_config_cannot_be_relabelled_as_another_algorithm(path):
    path.write_text(to_toml(load_config(path)))
    child = path.with_name("child.toml")
    child.write_text('extends = "base.toml"\nalgorithm.name = "gspo"')
    for arguments in ((path, ["algorithm.name=gspo"]), (child,)):
        with pytest.raises(InputError, match="would change only the label"):
            load_config(*arguments)


def test_a_set_takes_what_it_leaves_out_from_the_evaluation_and_the_rollout(path):
    sets = "evaluation.sets=[{name='a', data='a'}, {name='b', data='b', temperature=0, samples=1}]"
    overrides = [
        sets,
        "evaluation.temperature=0.7",
        "evaluation.samples=4",
        "rollout.max_new_tokens=9",
    ]
    a, b = load_config(path, overrides).evaluation.sets
    assert (a.temperature, a.samples, a.max_new_tokens) == (0.7, 4, 9)
    assert (b.temperature, b.samples) == (0, 1)


@pytest.mark.parametrize("name", ["accounts/acme/models/small", "tests"])
def test_an_endpoints_model_keeps_its_name(name):
    topology = {"engine": "openai", "url": "http://localhost:1/v1"}
    assert Config(model={"base": name}, topology=topology).model.base == name
