import pytest

from orchestrator.errors import InputError
from orchestrator.graders import json_schema
from orchestrator.graders.json_schema import JsonSchema

DRAFTS = "http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema"
SLOW, TEXT = "^(a|aa)+$", "a" * 80 + "!"


@pytest.mark.parametrize("draft", DRAFTS)
def test_a_multiple_is_reckoned_in_decimal_at_every_level_of_a_recursive_schema(draft):
    parts = {"price": {"multipleOf": 0.01}, "part": {"$ref": "#"}}
    schema = JsonSchema({"$schema": draft, "properties": parts})
    assert schema.violation({"part": {"price": 19.99}}) is None
    assert schema.violation({"part": {"price": 19.999}}).startswith("$.part.price: 19.999 is not")


def test_a_key_that_a_pattern_covers_is_checked_and_is_not_additional():
    rules = {"patternProperties": {"^n": {"type": "integer"}}, "additionalProperties": False}
    schema = JsonSchema({"properties": {"a": True}, **rules})
    assert [schema.violation(each) for each in ({"a": "x", "n1": 1}, ["b"])] == [None, None]
    assert schema.violation({"n1": "x"}) == "$.n1: 'x' is not of type 'integer'"
    assert "'b' was unexpected" in schema.violation({"n1": 1, "b": 1})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"patternProperties": {SLOW: {}}}, {TEXT: 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {TEXT: 1}),
        ({"$schema": DRAFTS[0], "pattern": SLOW, "items": {"$ref": "#"}}, [TEXT]),
    ],
)
def test_a_slow_pattern_is_stopped(monkeypatch, schema, value):
    monkeypatch.setattr(json_schema, "PATTERN_TIMEOUT_S", 0.01)
    with pytest.raises(TimeoutError, match="a `pattern` took"):
        JsonSchema(schema).violation(value)


def test_a_recursive_union_is_stopped(monkeypatch):
    monkeypatch.setattr(json_schema, "CHECK_CPU_S", 0.02)
    kinds = [{"properties": {"op": {"const": op}, "of": {"$ref": "#"}}} for op in "+-*/"]
    value = {}
    for _ in range(20):
        value = {"op": "/", "of": value}
    with pytest.raises(TimeoutError, match="checking the schema took"):
        JsonSchema({"anyOf": kinds}).violation(value)


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize("target", ["#/$defs/Typo", "#anchor", "other.json", "#/required/x"])
def test_a_reference_to_nowhere_is_refused_before_any_reply_meets_it(draft, target):
    parts = {"city": {"anyOf": [{"$ref": target}]}}
    with pytest.raises(InputError, match=r"the `\$ref` .* leads to nothing"):
        JsonSchema({"$schema": draft, "properties": parts, "required": ["city"]})


def test_references_that_lead_somewhere_are_followed():
    named = {"$id": "urn:city", "$ref": "#/$defs/Name", "$defs": {"Name": {"type": "string"}}}
    parts = {"city": {"$ref": "urn:city"}, "rule": {"$ref": DRAFTS[0]}, "$ref": {"const": {"$ref": "x"}}}  # fmt: skip
    schema = JsonSchema({"properties": parts, "$defs": {"City": named}})
    assert schema.violation({"city": "Paris", "rule": {}, "$ref": {"$ref": "x"}}) is None
    assert schema.violation({"city": 1}) == "$.city: 1 is not of type 'string'"
    older = {"$schema": DRAFTS[0], "dependencies": {"a": {"$ref": "#/items"}, "b": ["a"]}, "items": {}}  # fmt: skip
    assert JsonSchema(older).violation({"b": 1}) == "$: 'a' is a dependency of 'b'"


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize("key", ["$defs", "components"])
def test_a_reference_to_nowhere_is_found_behind_another(draft, key):
    parts = {"properties": {"next": {"$ref": "#"}, "city": {"$ref": f"#/{key}/Typo"}}}
    with pytest.raises(InputError, match="Typo' leads to nothing"):
        JsonSchema({"$schema": draft, "items": {"$ref": f"#/{key}/Trip"}, key: {"Trip": parts}})


def test_a_malformed_id_is_refused_in_words():
    with pytest.raises(InputError, match="is not a JSON Schema: Invalid IPv6 URL"):
        JsonSchema({"$id": "http://a/b", "items": {"$id": "http://["}})
