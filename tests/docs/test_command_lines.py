"""What the manual says to type is what the command line takes."""

import re

import pytest
from typer.main import get_command

from orchestrator.bundled import starter_files
from orchestrator.cli.app import app
from tests.configs import MINIMAL, faults, write
from tests.docs.pages import DOCS, PAGES, blocks, example, rlrun_arguments, spans

GROUP = get_command(app)
COMMANDS = {name: GROUP.get_command(None, name) for name in GROUP.list_commands(None)}
CALLS = [
    pytest.param(block.page, arguments, id=f"{block} {arguments[0]}")
    for block in blocks("sh")
    for line in block.shell_lines
    if (arguments := rlrun_arguments(line))
]


def flags_of(command):
    return {"--help", *(flag for parameter in command.params for flag in parameter.opts)}


@pytest.mark.parametrize(("page", "arguments"), CALLS)
def test_a_command_parses_and_its_overrides_validate(page, arguments, tmp_path):
    name, *rest = arguments
    overrides = COMMANDS[name].make_context(name, rest).params.get("overrides")
    if overrides:
        native = MINIMAL + '    graders = [{ kind = "math" }]'
        text = example(page, "variety") if page == "reference/synth-ai.md" else native
        found = faults(write(tmp_path / "config.toml", text), *overrides)
        assert [fault for fault in found if fault["severity"] == "error"] == []


@pytest.mark.parametrize("page", PAGES)
def test_a_command_in_prose_has_the_flags_that_it_is_given(page):
    for span in spans(page):
        if span.type == "code_inline" and (call := re.match(r"rlrun (\w\S*)(.*)", span.content)):
            given = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", call[2]))
            assert given <= flags_of(COMMANDS[call[1]]), span.content


def test_the_table_of_commands_has_them_all_and_every_starter():
    text = (DOCS / "reference/commands.md").read_text(encoding="utf-8")
    shown = {name for name, command in COMMANDS.items() if not command.hidden}
    assert set(re.findall(r"^\| `rlrun (\w[\w-]*)", text, re.MULTILINE)) == shown
    assert [name for name in starter_files() if f"`{name}`" not in text] == []
