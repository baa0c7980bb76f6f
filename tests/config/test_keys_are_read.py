"""No key is ever ignored. Other tests check each key's effect; this one finds keys without any.

It uses mypy's types, so reading `timeout_s` of one table does not count for another table's.
"""

import ast

import pytest

from orchestrator.config.fields import all_keys, sections_at
from orchestrator.config.stages import STAGE_SECTIONS, StageConfig
from tests.project import ROOT

pytestmark = pytest.mark.slow

READ_INDIRECTLY = {
    # From the document, or by name.
    "Config.sweep",
    "Config.tags",
    "SweepConfig.exclude",
    "SweepConfig.zip",
    "TrackingConfig.tensorboard",
    # By preflight, which saves each slice's tasks for the reports.
    "EvaluationConfig.slices",
    # By their types, as the run's inputs.
    "AgentConfig.files",
    "ExportStage.source",
    "McpCommand.files",
    # Dumped, as the teacher's `ModelConfig`.
    "LocalTeacherConfig.dtype",
    # Dumped, and shown to the model.
    "RemoteTool.description",
    "RemoteTool.parameters",
    # Dumped, as the defaults of each row's `ShellTask`.
    "ShellConfig.commit",
    "ShellConfig.editable",
    "ShellConfig.fail_to_pass",
    "ShellConfig.max_workspace_mb",
    "ShellConfig.outputs",
    "ShellConfig.partial_credit",
    "ShellConfig.pass_to_pass",
    "ShellConfig.protected",
    "ShellConfig.repository",
    "ShellConfig.requirements",
    "ShellConfig.setup",
    "ShellConfig.setup_timeout_s",
    "ShellConfig.solution",
    "ShellConfig.timeout_s",
    "ShellConfig.verify",
    "ShellConfig.verify_timeout_s",
}

EXAMPLE = """
from orchestrator.config.section import Section

class Used(Section):
    timeout_s: float

class Ignored(Section):
    timeout_s: float

    def check(self) -> bool:
        return self.timeout_s > 0

def wait(used: Used | None) -> float:
    return used.timeout_s if used else 0
"""


@pytest.fixture(scope="module")
def reads():
    """Every (class, attribute) that the package reads, other than to validate it."""
    from mypy import build, find_sources, nodes, options, types
    from mypy.server.subexpr import get_subexpressions

    settings = options.Options()
    settings.export_types = settings.preserve_asts = settings.ignore_missing_imports = True
    settings.incremental, settings.follow_imports = False, "skip"
    settings.per_module_options = {"pydantic.*": {"follow_imports": "silent"}}
    sources = find_sources.create_source_list([str(ROOT / "orchestrator")], settings)
    result = build.build([*sources, build.BuildSource(None, "example", EXAMPLE)], settings)

    def classes_of(type_):
        type_ = types.get_proper_type(type_)
        if isinstance(type_, types.UnionType):
            return [name for item in type_.items for name in classes_of(item)]
        if isinstance(type_, types.TypeVarType):
            return classes_of(type_.upper_bound)
        if isinstance(type_, types.Instance):
            return [type_.type.fullname]
        return []

    texts = {each.module: (ROOT / each.path).read_text() for each in sources}
    found = set()
    for module, text in (texts | {"example": EXAMPLE}).items():
        if module.startswith("orchestrator.validation"):
            continue
        skipped = lines_of_checks(text)
        for node in get_subexpressions(result.files[module]):
            if isinstance(node, nodes.MemberExpr) and node.line not in skipped:
                found |= {(name, node.name) for name in classes_of(result.types.get(node.expr))}
    return found


def lines_of_checks(source):
    functions = (ast.FunctionDef, ast.AsyncFunctionDef)
    return {
        line
        for owner in ast.parse(source).body
        if isinstance(owner, ast.ClassDef)
        for node in owner.body
        if isinstance(node, functions) and node.name.partition("_")[0] == "check"
        for line in range(node.lineno, node.end_lineno + 1)
    }


def test_a_read_counts_only_for_its_own_table(reads):
    assert ("example.Used", "timeout_s") in reads
    assert ("example.Ignored", "timeout_s") not in reads


def test_the_package_reads_every_key(reads):
    sections = {section for parts in ((), *all_keys()) for section in sections_at(parts)}
    unread = set()
    for section in sections:
        bases = [f"{each.__module__}.{each.__name__}" for each in section.__mro__]
        # A stage's override tables are merged into its settings, and are read from there.
        merged = STAGE_SECTIONS if issubclass(section, StageConfig) else ()
        for key in section.model_fields.keys() - {"kind", *merged}:
            if not any((name, key) in reads for name in bases):
                unread.add(f"{section.__name__}.{key}")
    assert " ".join(sorted(unread - READ_INDIRECTLY)) == ""
