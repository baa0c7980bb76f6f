import json
import tomllib

import pytest
from jsonschema import Draft202012Validator

from orchestrator.bundled import TEMPLATES
from tests.configs import EXAMPLES
from tests.project import ROOT, rlrun


@pytest.fixture(scope="module")
def schema():
    return json.loads(rlrun("schema").stdout)


def test_it_is_a_json_schema_in_which_every_key_is_described(schema):
    Draft202012Validator.check_schema(schema)
    sections = (schema, *schema["$defs"].values())
    assert all(f["description"] for s in sections for f in s.get("properties", {}).values())


def test_an_editor_accepts_the_examples_and_flags_mistakes(schema):
    validator = Draft202012Validator(schema)
    for file in (*EXAMPLES, *TEMPLATES.glob("*/configs/*.toml")):
        validator.validate(tomllib.loads(file.read_text()))
    for mistake in (
        "training.stps = 1",
        "training.steps = 0",
        "rollout.group_size = 0",
        "rollout.temperature = 0",
        "algorithm.name = 'sac'",
        "environment = {kind = 'arithmetic', train = 'x'}",
        "environment = [{graders = [{kind = 'math', pattern = 'x'}]}]",
    ):
        assert not validator.is_valid(tomllib.loads(mistake)), mistake


def test_the_reference_page_is_current():
    """To update it: rlrun schema --markdown > docs/config-reference.md"""
    assert (ROOT / "docs/config-reference.md").read_text() == rlrun("schema", "--markdown").stdout
