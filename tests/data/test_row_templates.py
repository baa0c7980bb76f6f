"""A template that is filled in without Jinja gives what Jinja would."""

import keyword
from itertools import product

from orchestrator.data.jinja import JINJA, compile_template
from orchestrator.data.row_templates import RowTemplate
from orchestrator.data.rows import Row

WORDS = [*keyword.kwlist, *JINJA.globals, "true", "false", "none", "self", "loop", "caller", "é"]
PIECES = ["{{ a }}", "{{B}}", "{{ n }}", "{{ null }}", "{{ gone }}", "{{- a }}", "{", "}", "{#", "#}", " x\n", "\r\n"]  # fmt: skip
ROW = Row({"a": "{{ b }}", "b": "two", "n": 3, "null": None} | dict.fromkeys(WORDS, "column"))


def outcome(build, source):
    try:
        template = build(source, "prompt")
        return template.columns, template.all_columns, template.render(ROW)
    except Exception as error:
        return type(error), str(error)


def test_plain_templates_are_filled_in_as_by_jinja():
    sources = ["", r"\boxed{{{ a }}}", *(f"{{{{ {word} }}}}" for word in WORDS)]
    for source in sources + ["".join(pair) for pair in product(PIECES, repeat=2)]:
        assert outcome(RowTemplate, source) == outcome(compile_template, source), source
