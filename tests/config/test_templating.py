"""What a template renders to, and what it is refused for."""

import json
import os
import tomllib

import pytest

from orchestrator.config.document import read_config_file
from orchestrator.config.issues import ConfigError
from orchestrator.config.templating import rendering
from tests.configs import write

AWKWARD = [
    "",
    " a",
    '"',
    '"""',
    "'''",
    "\\",
    'a"\nb = "',
    "x\n[table]\n",
    "# {{ y }}",
    "\0\x7f\u2028é😀",
    "a.b",
    "1, 2]",
]


@pytest.fixture
def render(tmp_path):
    def rendered(text, **variables):
        file = read_config_file(write(tmp_path / "t.toml.j2", text), variables)
        if faults := file.syntax_errors():
            raise ConfigError(faults)
        return file.data

    return rendered


def error_of(render, text, **variables):
    with pytest.raises(ConfigError) as raised:
        render(text, **variables)
    return raised.value.diagnostics[0]


@pytest.mark.parametrize("v", AWKWARD)
def test_a_value_stays_one_value_wherever_it_is_put(render, v):
    text = r"""
        {% macro pair(key, value) %}{{ key }} = "<{{ value }}>" # it's {{ value }}{% endmacro %}
        {% set captured %}say "{{ v }}"{% endset %}
        bare = {{ v }} # {{ v }} "
        basic = "\t{{ v }}{{ v }}"
        literal = 'C:\{{ v }}"'
        long = QQQ{{ v }}
        a"{{ v }}""b \
          {{ v }}QQQ
        long_literal = '''
        '{{ v }}''\{{ v }}'''
        word = run-{{ v }}
        list = [{{ v }}, "{{ v }}", {{ [v] }}, { k{{ v }} = {{ v }}, "q{{ v }}" = 1 }]
        {{ pair("macro", v) }}
        block = {{ captured }}
        quoted_block = '{{ captured }}'
        [t.{{ v }}]
        {{ v }}.x = {{ {v: v} }}
    """.replace("QQQ", '"""')
    assert render(text, v=v) == {
        "bare": v,
        "basic": f"\t{v}{v}",
        "literal": f'C:\\{v}"',
        "long": f'{v}\na"{v}""b {v}',
        "long_literal": f"'{v}''\\{v}",
        "word": f"run-{v}",
        "list": [v, v, [v], {f"k{v}": v, f"q{v}": 1}],
        "macro": f"<{v}>",
        "block": f'say "{v}"',
        "quoted_block": f'say "{v}"',
        "t": {v: {v: {"x": {v: v}}}},
    }


@pytest.mark.parametrize(
    ("text", "toml"),
    [
        ("a = {{ [n, 1e-5, true, (1, 2), {'b': 'c'}] }}", "a = [5, 1e-5, true, [1, 2], {b = 'c'}]"),
        (
            "a = 1e-{{ n }}\nb = -{{ n }}.5\nc = '{{ true }}{{ 1 ~ false }}'",
            "a = 1e-5\nb = -5.5\nc = 'true1false'",
        ),
        (
            "{% set n = n | default(1) %}{% set m = m | default(2) %}a = [{{ n }}, {{ m }}]",
            "a = [5, 2]",
        ),
        (
            "a = [{% for i in range(3) %}{{ i }}{% if not loop.last %},{% endif %}{% endfor %}]",
            "a = [0, 1, 2]",
        ),
        ("a = 'x{{ '-lora' if n > 9 }}'", "a = 'x'"),
        ("{% macro m(r) %}\n{ rank = {{ r }} }\n{% endmacro %}a = {{ m(n) }}", "a = {rank = 5}"),
        (
            "{% macro m(r) %}\n{{ r }}\n{% endmacro %}a = {{ m([n]) }}\nb = [{{ m(1) }}]",
            "a = [5]\nb = [1]",
        ),
        (
            "{% macro m(k) %}\n[[s]]\nk = {{ k }}\n{% endmacro %}{{ m(1) }}{{ m('x') | trim | indent }}",
            "s = [{k = 1}, {k = 'x'}]",
        ),
        (
            "{% macro m() %}[t]\n{{ caller() }}{% endmacro %}{% call m() %}a = {{ n }}{% endcall %}",
            "t.a = 5",
        ),
        (
            "{% set s %}run{% endset %}a = {{ s }}\nb = {{ s == 'run' }}\nc = {{ s | upper }}\n{{ s }}_x = 1",
            "a = 'run'\nb = true\nc = 'RUN'\nrun_x = 1",
        ),
        (
            "{% set s | upper %}r-{{ n }}{% endset %}a = {{ s }}\nb = '{% filter upper %}x{% endfilter %}'",
            "a = 'R-5'\nb = 'X'",
        ),
        (
            "{% set s = namespace(n=0) %}{% for i in [1, 2] %}{% set s.n = s.n + i %}{% endfor %}a = {{ s.n }}",
            "a = 3",
        ),
        (
            "{% for k, v in {'a': 1, 'b': 2}.items() if v > 1 %}{{ k }} = {{ v }}{% endfor %}",
            "b = 2",
        ),
        (
            "a = {{ ['%.0e' % 0.001, '{:03d}'.format(n), '%d' | format(n), 'o/m'.split('/')[-1], 'abc'[1:]] }}",
            "a = ['1e-03', '005', '5', 'm', 'bc']",
        ),
        (
            "a = {{ ['2', '1'] | map('int') | sort }}\nb = {{ [1, 2, 3] | select('odd') | join('-') }}",
            "a = [1, 2]\nb = '1-3'",
        ),
        (
            "a = {{ range(2) + [n] }}\nb = {{ {'items': 1}.items }}\nc = {{ {'k': 2}.values() }}",
            "a = [0, 1, 5]\nb = 1\nc = [2]",
        ),
        (
            "a = {{ [1, 2] | reverse }}\nb = {{ [1, 2, 3] | select('odd') | length }}",
            "a = [2, 1]\nb = 2",
        ),
        ("prompt = '{% raw %}{{ question }}{% endraw %} {{ n }}'", "prompt = '{{ question }} 5'"),
    ],
)
def test_jinja_works_as_an_author_expects(render, text, toml):
    assert json.dumps(render(text, n=5)) == json.dumps(tomllib.loads(toml))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("a = 1\n{% for i in [1] %}\nb = {{ lr }}\n{% endfor %}", 3, "--var lr=VALUE"),
        ("a = {{ [sise] }}", 1, "there is a --var `size`"),
        ("a = 1\n# a = {{ lr }}", 2, "{# its own #}"),
        ('a = 1\nprompt = "{{ question }}"', 2, "{% raw %}"),
        ("prompt = '''\nChoose.\n{% for c in choices %}{{ c }}{% endfor %}'''", 3, "{% raw %}"),
        ("a = 1\n{% if %}", 2, "not valid Jinja"),
        ("a = 1\nb = {{ 1 / 0 }}", 2, "division by zero"),
        ("a = 1\nb = {{ 1 | defualt(2) }}", 2, "did you mean `default`?"),
        ("a = {{ [1] | random }}", 1, "no filter `random`"),
        ("a = {{ none }}", 1, "no empty value"),
        ("a = {{ range | string }}", 1, "not a value"),
        ("a = {{ size.__class__ }}", 1, "'__class__' of 'str' object is unsafe"),
        ("a = {{ [].append(1) }}", 1, "'append' of 'list' object is unsafe"),
        ("a = {{ lipsum() }}", 1, "`lipsum` is undefined"),
        ("a = {{ [range] | join }}", 1, "not a value"),
        ("a = {{ {'b': 1}.c }}", 1, "no `c`, only ['b']"),
        ("a = 1\n{{ 'b = 2' }}\n", 2, "never lines of TOML"),
        ('a = 1\nb = "C:\\{{ size }}"', 2, "single quotes"),
        ("a = 1\nb = '''{{ size }}\nc = 1\n", 2, "not valid TOML"),
        (
            "{# one\ntwo #}\nx = '''\n\n'''\n{%- for i in [1, 2] %}\n\na = {{ i }}\n{% endfor %}",
            8,
            "set twice",
        ),
        ("{% macro m() -%}\n\n  a = oops\n{% endmacro %}\n\n{{ m() }}", 3, '"quotes"'),
        ("a =\xa0{{ size }}", 1, "no-break"),
        ("```jinja\na = {{ size }}\n```", 1, "Markdown"),
        ("a = {{ 2 ** 60 * 2 ** 60 }}", 1, "64 bits"),
        ("a = {{ 'x' * 10 ** 12 }}", 1, "256 MiB"),
        ("a = {{ range(10 ** 12) }}", 1, "100,000 numbers"),
        ("a = {{ '%999999999d' % 1 }}", 1, "256 MiB"),
        ("a = {{ '{:{}}'.format(1, 999999999) }}", 1, "256 MiB"),
        ("a = {{ '%999999999d' is odd }}", 1, "256 MiB"),
        ("a = 1\n{% raw %}b", 2, "Missing end of raw"),
        ("{% set s = 'x' * 9999 %}\na = {{ s | replace('x', s) | replace('x', s) }}", 2, "256 MiB"),
        (
            "{% set s = 'x' * 9999 %}\n{% for i in range(200) %}# {{ s }}{% endfor %}",
            2,
            "1,000,000 characters",
        ),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", 1, "nests too deeply"),
        ("a = {{ " + "(" * 999 + "1" + ")" * 999 + " }}", None, "nests too deeply"),
        ("a = 1\n{% include 't.toml.j2' %}", 2, "a file refer to itself?"),
        ("{% include 't.tml.j2' %}", 1, "did you mean `t.toml.j2`?"),
        ("{% include part %}", 1, "--var part="),
        ("#" * 1_000_001, None, "1,000,000 characters"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_is_at_the_templates_own_line(render, text, line, words):
    found = error_of(render, text, size="135M")
    assert words in found.message
    assert found.location.line == line
    assert not line or found.location.source == text.split("\n")[line - 1]


@pytest.mark.parametrize(
    "text",
    [
        "{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% for c in r if false %}{% endfor %}{% endfor %}{% endfor %}",
        "{% set s = 'x' %}" + "{% set s = s ~ s %}" * 40,
        "{% set s = [] %}" + "{% set s = [s, s] %}" * 40 + "{{ s }}",
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(40) }}",
        "b = {{ 9 ** (9 ** 9) }}",
        "b = {{ 1 | round(999999999, 'ceil') }}",
    ],
    ids=["loops", "text", "lists", "macros", "power", "precision"],
)
def test_a_runaway_template_is_stopped_at_its_line(render, monkeypatch, text):
    monkeypatch.setattr(rendering, "MAX_CPU_S", 0.3)
    found = error_of(render, f"a = 1\n{text}")
    assert (found.message, found.location.line) == (rendering.RUNAWAY, 2)


def test_an_operation_that_cannot_be_interrupted_is_killed(render, monkeypatch):
    monkeypatch.setattr(rendering, "KILL_AFTER_S", 1)
    text = "{% set a, b = [], [] %}" + "{% set a, b = [a, a], [b, b] %}" * 60 + "a = {{ a == b }}"
    assert error_of(render, text).message == rendering.RUNAWAY


def test_a_branch_that_is_not_taken_is_never_evaluated(tmp_path):
    text = "a = 1\n{% if false %}b = {{ 9 ** (9 ** 9) + n }}{% endif %}"
    file = read_config_file(write(tmp_path / "t.toml.j2", text))
    assert (file.data, file.variables) == ({"a": 1}, {"n"})


def test_includes_are_relative_to_their_file_and_see_the_variables(render, tmp_path):
    write(tmp_path / "parts/macros.j2", "{% macro m() %}a = {{ n }}{% endmacro %}")
    write(
        tmp_path / "parts/a.j2", "{% import 'macros.j2' as x %}{{ x.m() }}\n{% include '../b.j2' %}"
    )
    write(tmp_path / "b.j2", "\nb = {{ 1 // n }}")
    text = "{% include 'parts/a.j2' %}{% include 'absent.j2' ignore missing %}"
    assert [render(text, n=n) for n in (1, 2)] == [{"a": 1, "b": 1}, {"a": 2, "b": 0}]
    assert error_of(render, text, n=0).location == (str(tmp_path / "b.j2"), 1, "b = {{ 1 // n }}")


def test_a_template_can_fill_the_blocks_of_another(render, tmp_path):
    write(tmp_path / "base.j2", "a = 1\n{% block more %}b = {{ n }}\n{% endblock %}")
    text = "{% extends 'base.j2' %}{% block more %}{{ super() }}c = 3{% endblock %}"
    assert render(text, n=2) == {"a": 1, "b": 2, "c": 3}


@pytest.mark.parametrize("name", ["../other.toml", "link.toml", "{}/other.toml"])
def test_nothing_outside_the_folder_is_included(tmp_path, name):
    other = write(tmp_path / "other.toml", "private = 1")
    template = write(tmp_path / "in/t.toml.j2", "{% include name ignore missing %}")
    (tmp_path / "in/link.toml").symlink_to(other)
    with pytest.raises(ConfigError, match="is outside the folder"):
        read_config_file(template, {"name": name.format(tmp_path)})


def test_an_included_file_is_read_again_when_it_changes(tmp_path):
    part = write(tmp_path / "part.j2", "a = {{ n }}")
    template = write(tmp_path / "t.toml.j2", "{% include 'part.j2' %}")
    first = read_config_file(template, {"n": 1})
    assert (first.data, first.variables, first.paths) == ({"a": 1}, {"n"}, [template, part])
    write(part, "b = {{ n }}")
    assert read_config_file(template, {"n": 1}).data == {"b": 1}


def test_a_file_that_was_missing_is_included_once_it_exists(render, tmp_path):
    text = "a = 1\n{% include 'local.j2' ignore missing %}"
    assert render(text) == {"a": 1}
    write(tmp_path / "local.j2", "b = 2")
    assert render(text) == {"a": 1, "b": 2}


def test_a_template_is_rendered_once_for_the_same_files_and_variables(
    render, tmp_path, monkeypatch
):
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    write(tmp_path / "part.j2", "a = {{ n }}")
    values = [1, 1.0, True, 1, 1.0]
    rendered = [render("{% include 'part.j2' %}", n=n)["a"] for n in values]
    assert (repr(rendered), len(forks)) == (repr(values), 3)
