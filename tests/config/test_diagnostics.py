import json

import pytest
from pydantic import TypeAdapter

from orchestrator.config.fields import all_keys, sections_at
from orchestrator.config.loading import PLACEHOLDERS
from orchestrator.config.run import Config
from tests.configs import MINIMAL, faults, only_fault, places, write
from tests.project import rlrun


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path.joinpath("config.toml").relative_to(tmp_path)


def test_errors_of_every_sort_come_in_one_pass_each_at_its_line(path):
    write(
        path,
        """
        seed = "7"
        algorithm.kl_coeff = 0.1
        model = { base = "org/model", lora = { rank = 0 } }

        [[environment]]
        kind = "arithmetic"

        [[environment]]
        kind = "dataset"
        train = "gone.jsonl"
        graders = [
          { kind = "math" },
          { kind = "python", function = "gone.py:f", wieght = 2 },
        ]

        [[evaluation.sets]]
        name = "a"
        data = "gone.jsonl"
        [[evaluation.sets.graders]]
        kind = "length"
        min = 9
        max = 3

        [training]
        updates_per_step = 5
        warmup_steps = 21
    """,
    )
    assert places(path) == [
        (1, "seed"),
        (2, "algorithm.kl_coeff"),
        (3, "model.lora.rank"),
        (10, "environment.1.train"),
        (13, "environment.1.graders.1.wieght"),
        (13, "environment.1.graders.1.function"),
        (18, "evaluation.sets.0.data"),
        (21, "evaluation.sets.0.graders.0.min"),
        (25, "training.updates_per_step"),
        (26, "training.warmup_steps"),
    ]


def test_the_text_shows_file_line_reason_fix_and_the_lines_involved(path):
    write(path, MINIMAL, "[rollout]\ngroup_size = 3\n[training]\nupdates_per_step = 8\n")
    assert rlrun("validate", path).stdout.splitlines()[:3] == [
        "config.toml:8: error: training.updates_per_step: 8 does not divide the 12 rollouts of a "
        "step (prompts_per_step x group_size); 6 or 4 would",
        "    8 | updates_per_step = 8",
        "    6 | group_size = 3",
    ]


def test_an_error_is_placed_where_the_value_that_wins_was_written(path):
    base = path.parent / "shared" / "base.toml"
    write(base, MINIMAL, "[rollout]\ngroup_size = 1\ntop_p = 2\nconcurrency = 0\ntimeout_s = 0\n")
    child = write(
        path.parent / "runs" / "child.toml",
        'extends = "../shared/base.toml"\nrollout.top_p = 3\nrollout.concurrency = 1\n',
    )
    found = faults(child, "rollout.timeout_s=-1", "model.lora={rnk=1}")
    assert {(f["file"], f["line"], f["key"]) for f in found} == {
        ("shared/base.toml", 6, "rollout.group_size"),
        ("runs/child.toml", 2, "rollout.top_p"),
        ("--set", None, "rollout.timeout_s"),
        ("--set", None, "model.lora.rnk"),
    }
    assert "| rollout.timeout_s=-1" in rlrun("plan", child, "--set", "rollout.timeout_s=-1").stderr


def test_an_error_in_a_default_points_at_the_line_that_brought_it_about(path):
    write(
        path, MINIMAL, '[algorithm]\nname = "gspo"\n[rollout]\nprompts_per_step = 1\ngroup_size = 6'
    )
    assert places(path) == [(8, "training.updates_per_step")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[training]\nsteps = '99'\nwarmup_steps = 50", [(6, "training.steps")]),
        ("[training]\nstepz = 99\nwarmup_steps = 50", [(6, "training.stepz")]),
        ("[training]\ngroup_size = 5\nupdates_per_step = 5", [(6, "training.group_size")]),
        (
            "[trainng]\nsteps = 0\nupdates_per_step = 5",
            [(5, "trainng"), (6, "trainng.steps"), (7, "trainng.updates_per_step")],
        ),
        (
            "[[environment.graders]]\nkind = 'exactt'\nignore_case = 1",
            [(6, "environment.graders.0.kind"), (7, "environment.graders.0.ignore_case")],
        ),
        (
            "[[environment.graders]]\nkind = 'other'\nown_key = 1",
            [(6, "environment.graders.0.kind")],
        ),
        (
            "[[environment.graders]]\nkind = 'python'\nfuncton = 'a:b'",
            [(7, "environment.graders.0.functon")],
        ),
        (
            "[[environment.graders]]\nkind = 'exact'\nweight = 'x'\nanswer = 'gone'",
            [(7, "environment.graders.0.weight"), (8, "environment.graders.0.answer")],
        ),
        ("[[environment.graders]]\nkind = 'python'", [(5, "environment.graders.0.function")]),
    ],
)
def test_an_error_causes_no_others_and_hides_no_other(path, text, expected):
    assert places(write(path, MINIMAL, text)) == expected


def test_misspelt_required_tables_are_not_also_called_missing(path):
    write(path, MINIMAL.replace("[model]", "[modell]").replace("environment", "enviroment"))
    assert places(path) == [(1, "modell"), (3, "enviroment")]
    assert places(write(path, "")) == [(1, "model"), (1, "environment")]


def test_every_required_key_has_a_placeholder():
    sections = {section for parts in ((), *all_keys()) for section in sections_at(parts)}
    for section in sections:
        for name, field in section.model_fields.items():
            if field.is_required() and name != "kind" and (name, section) != ("model", Config):
                value = "unknown" if name == "model" else PLACEHOLDERS.get(name, "unknown")
                TypeAdapter(field.rebuild_annotation()).validate_python(value)


def test_the_pass_goes_on_after_bad_syntax(path):
    write(path, "[model]\nbase = org/model\n[training]\nsteps = 1\nsteps = 2\nlr = 1\nx = True\n")
    found = faults(path)
    assert [fault["line"] for fault in found] == [2, 5, 6, 7]
    fixes = ('in "quotes"', "set twice", "did you mean `learning_rate`", "lower case")
    assert all(fix in fault["message"] for fix, fault in zip(fixes, found, strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('prompt = "C:\\data"', "'single quotes'"),
        ("prompt = \u201cx\u201d", "straight quotes"),
        ("prompt =", "leave the key out"),
        ("prompt: 1", "write key = value"),
        ('operations = ["add"\nmax_operand = 9', "missing comma or bracket"),
        ("[model]", "opened twice"),
        ("max_operand = 0x" + "f" * 5000, "at most 64 bits"),
        ("max_operand = '9'", "remove the quotes"),
        ("max_operand = 9.0", "write 9"),
        ("max_operand = 1", "the nearest that works is 5"),
        ("operations = 'add'", 'write ["add"]'),
        ("seed = 1", "`seed` (above the first table)"),
        ("[environment.graders]\nkind = 'math'", "[[environment.graders]], with double brackets"),
        ("[eval]\nevery = 5", "did you mean `evaluation`"),
        ('[algorithm]\nname = "dpo"', 'is no RL preset; add a [[stages]] table with kind = "dpo"'),
        ('[algorithm]\nname = "SAC"', "not known as an RL preset; choose from grpo"),
        ('[algorithm]\nname = "gpro"', "did you mean `grpo`"),
        ("[algorithm]\nkl = 0.1", "did you mean `kl_coef`"),
        ("prompt = 'Solve: {question}'", "`{question}` stays as it is"),
        ("prompt = '{{ range(9) | random }}'", "No filter named 'random'"),
        ("[rollout]\ntop_k = 20", "use `top_p`"),
        ("[training]\nnum_generations = 4", "`rollout.group_size`"),
        ("[training]\noptimizer_offload = true", "did you mean `offload_optimizer`"),
    ],
    ids=range(23),
)
def test_a_common_mistake_gets_its_fix(path, text, message):
    assert message in only_fault(write(path, MINIMAL, text))


def test_a_file_that_cannot_be_read_is_a_diagnostic_too(path):
    write(path, MINIMAL)
    assert "did you mean `config.toml`" in only_fault(path.with_name("confg.toml"))


def test_strict_makes_warnings_errors(path):
    write(path, MINIMAL, "[evaluation]\nevery = 99")
    assert only_fault(path).startswith("warning")
    result = rlrun("validate", path, "--strict", "--format", "json")
    assert (result.exit_code, json.loads(result.stdout)[0]["severity"]) == (2, "error")


def test_github_annotations_keep_text_as_text(path):
    path = write(path.with_name("a,b.toml"), MINIMAL, '[algorithm]\nname = "5%\\n::stop"')
    (line,) = rlrun("validate", path, "--format", "github").stdout.splitlines()
    assert line.startswith("::error file=a%2Cb.toml,line=6,title=rlrun::algorithm.name: `5%25%0A::")


def test_a_line_of_a_config_cannot_steer_the_terminal_or_forge_a_line(path):
    write(path, MINIMAL, '[algorithm]\nname = "\\u001b[2J\\n::error::x"')
    output = rlrun("validate", path).stdout
    assert "\x1b" not in output
    assert not any(line.startswith("::") for line in output.splitlines())


@pytest.mark.parametrize(
    "line", ['api_key = "hunter-2"', "api_key_env = 'hunter-2'", 'url = "http://me:hunter-2@host"']
)
def test_a_secret_is_not_copied_into_the_log(path, line):
    result = rlrun("validate", write(path, MINIMAL, f"[topology]\n{line}"))
    assert f"6 | {line.replace('hunter-2', '***')}" in result.stdout
    assert "hunter" not in result.output


def test_a_folder_is_searched_and_a_shared_error_reported_once(path):
    folder = path.parent / "configs"
    write(folder / "base.toml", "[rollout]\ngroup_size = 1\n")
    for name in ("a.toml", "deep/b.toml"):
        write(folder / name, f"extends = '{(folder / 'base.toml').absolute()}'\n", MINIMAL)
    write(folder / "pyproject.toml", "[project]")
    write(folder / "netlify.toml", "[build]")
    write(folder / ".venv" / "x.toml", "?")
    write(folder / "runs" / "old" / "config.toml", "?")
    write(folder / "runs" / "old" / "run.json", "{}")
    assert places(folder) == [(2, "rollout.group_size")]
    assert "Checked 3 configs: 1 error." in rlrun("validate", folder).stdout
    (path.parent / "empty").mkdir()
    assert "no config in this folder" in only_fault(path.parent / "empty")


def test_a_file_of_misspelt_keys_is_a_config_and_a_base_may_leave_things_to_its_children(path):
    write(
        path.with_name("base.toml"),
        MINIMAL,
        "[compute]\ngpu_count = 2\n[topology]\ntype = 'single_node_split'",
    )
    write(path, "extends = 'base.toml'\n[topology]\ngpus_for_inference = 1\ngpus_for_training = 1")
    assert faults(path.parent) == []
    write(path.with_name("other.toml"), "extend = 'base.toml'")
    assert "did you mean `extends`" in str(faults(path.parent))
