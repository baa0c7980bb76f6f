"""Seeded, over configs that are made from the schema."""

import copy
import datetime
import random
import tomllib

import pytest
import tomli_w
from jsonschema import Draft202012Validator

from orchestrator.cli.plans import plan_lines
from orchestrator.config.issues import ConfigError
from orchestrator.config.reference import json_schema
from orchestrator.config.run import to_toml
from orchestrator.validation.runner import load_config, plan_or_raise, validate_config
from tests.configs import EXAMPLES, MINIMAL, model_folder, only_fault, settings, write
from tests.project import write_lines

SCHEMA = json_schema()
TEXTS = ("a", "é\t'\"\\", "two\r\nlines", "{{ question }}", "rows.jsonl", "~/x", "007")
SPECIAL = {
    "base": "./model",
    "function": "./rewards.py:score",
    "url": "http://localhost:1",
    "name": None,
    "api_key_env": "KEY",
    "advantage": "centered",
    "loss": "cispo",
    "time": "1:00",
    "set": "dataset",
    "chat_template": "{{ messages }}",
    "gpu_type": "T4",
}
JUNK = (
    0,
    -1,
    2,
    2**63 - 1,
    1e308,
    1e-320,
    float("nan"),
    True,
    "",
    " ",
    "\0",
    "/",
    "a" * 300,
    "(",
    "{{",
    "{{ 1 / 0 }}",
    "a:b",
    ":",
    ".:x",
    "~nobody/x",
    "/dev/null",
    [],
    [[]],
    [{}],
    {},
    {"kind": []},
    {"": 1},
    {"type": 1},
    datetime.date(2000, 1, 1),
)


def sample(rng, node, name=""):
    if "$ref" in node:
        return sample(rng, SCHEMA["$defs"][node["$ref"].rpartition("/")[2]])
    if "anyOf" in node:
        return sample(rng, rng.choice(node["anyOf"]), name)
    if "const" in node or "enum" in node:
        return node["const"] if "const" in node else rng.choice(node["enum"])
    match node.get("type"):
        case "object" if "properties" in node:
            usual = {"kind", "model", "base", "environment", "graders", "train", "hub", "split"}
            usual |= {"function", "pattern", "data", "buffer_tokens", "max", "min_reward"}
            fields = node["properties"].items()
            chosen = [(k, f) for k, f in fields if k in usual or rng.random() < 0.25]
            return {k: sample(rng, field, k) for k, field in chosen if k != "extends"}
        case "array":
            return [sample(rng, node["items"], name) for _ in range(rng.randint(1, 2))]
        case "integer":
            return max(node.get("minimum", 1), rng.choice((1, 2, 4, 8, 64)))
        case "number":
            return rng.choice((0.25, 1e-5, 0.1 + 0.2))
        case "boolean":
            return rng.random() < 0.5
        case "string":
            return SPECIAL.get(name, rng.choice(TEXTS)) or f"n{rng.randrange(999)}"
    return {rng.choice(TEXTS): rng.choice((1, 1.0, "x", True))}


@pytest.fixture
def folder(tmp_path):
    model_folder(tmp_path / "model")
    write(tmp_path / "rewards.py", "def score(completion): ...")
    write_lines(tmp_path / "rows.jsonl", [{"question": f"{n}", "answer": n} for n in range(9)])
    return tmp_path


def test_resolve_write_load_is_the_identity_and_the_schema_accepts_what_loads(folder):
    rng, loaded = random.Random(0), 0
    validator = Draft202012Validator(SCHEMA)
    while loaded < 150:
        document = sample(rng, SCHEMA)
        try:
            config = load_config(write(folder / "given.toml", tomli_w.dumps(document)))
        except ConfigError:
            continue
        loaded += 1
        resolved = to_toml(config)
        again = load_config(write(folder / "elsewhere" / "resolved.toml", resolved))
        assert settings(again) == settings(config)
        assert to_toml(again) == resolved
        validator.validate(document)
        validator.validate(tomllib.loads(resolved))


def slots(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from slots(node[key])


def mutated(rng, document):
    for _ in range(rng.randint(1, 3)):
        node, key = rng.choice(list(slots(document)) or [(document, "x")])
        value = node.pop(key) if key != "x" else 1
        change = rng.randrange(4)
        if isinstance(node, list):
            node.append(copy.deepcopy(rng.choice(JUNK)))
        elif change == 0:
            node[key[:-1]] = value
        elif change < 3:
            node[key] = copy.deepcopy(rng.choice(JUNK))
    text = tomli_w.dumps(document)
    if rng.random() < 0.25:
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *"\"'[]{}=,.#\\\n\0"]) + text[at + rng.randrange(3) :]
    return text


@pytest.mark.parametrize("seed", range(3))
def test_a_mutated_config_ends_in_a_plan_or_in_diagnostics_at_real_lines(folder, seed):
    rng, outcomes = random.Random(seed), set()
    examples = [tomllib.loads(file.read_text()) for file in EXAMPLES]
    for _ in range(300):
        document = (
            copy.deepcopy(rng.choice(examples)) if rng.random() < 0.5 else sample(rng, SCHEMA)
        )
        document["model"]["base"] = "./model"
        path = folder / "config.toml"
        path.write_text(text := mutated(rng, document))
        verdict = validate_config(path, (), "plan")
        for each in verdict.diagnostics:
            if each.severity != "note" and each.location.file == str(path):
                assert each.location.source in ("", text.split("\n")[each.location.line - 1])
        try:
            outcomes.add("\n".join(plan_lines(plan_or_raise(verdict)[1]))[:4])
        except ConfigError:
            assert any(each.severity == "error" for each in verdict.diagnostics)
            outcomes.add("refused")
    assert outcomes == {"Plan", "refused"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a." * 400_000 + "a = 1", "at most 32 levels"),
        ("[" + "'a' ." * 150_000 + "a]", "at most 32 levels"),
        ("a = " + "{a=" * 200_000, "at most 32 levels"),
        ("a = " + "[" * 40 + "]" * 40, "at most 32 levels"),
        ("#" * 1_000_001, "at most 1,000,000 characters"),
        ('extends = "config.toml"', "goes in a circle"),
    ],
    ids=range(6),
)
def test_a_config_past_a_limit_is_refused(tmp_path, text, message):
    assert message in only_fault(write(tmp_path / "config.toml", text))


def test_a_long_chain_and_a_circle_through_a_link_are_refused_at_their_line(tmp_path):
    for number in range(20):
        write(tmp_path / f"{number}.toml", f'extends = "{number + 1}.toml"\n', MINIMAL)
    assert "at most 16 files" in only_fault(tmp_path / "0.toml")
    (tmp_path / "20.toml").symlink_to("18.toml")
    assert "18.toml -> " in only_fault(tmp_path / "18.toml")
