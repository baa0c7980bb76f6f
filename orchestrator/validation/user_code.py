"""Checks that the files and functions that a config names exist. The user's code is never run."""

import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.issues import Issue
from orchestrator.config.kind import Needs
from orchestrator.config.resolved_stage import OWN_TABLE
from orchestrator.config.stages import UnloadedStageConfig
from orchestrator.errors import did_you_mean, did_you_mean_file
from orchestrator.python_source import UNREADABLE_SOURCE, find_source_file, read_source


@requires(Access.FILES)
def check_files_and_functions(context: CheckContext) -> Iterator[Issue]:
    spec = context.stage.spec
    needs = Needs.union([context.settings.table_needs, spec.needs.under(OWN_TABLE)])
    for key, import_path in needs.import_paths.items():
        yield from _check_import_path(key, import_path)
    for key, file in needs.files.items():
        if not os.path.isfile(file):  # noqa: PTH113 (never raises)
            yield context.error(key, f"there is no file {file}{did_you_mean_file(Path(file))}")
    if isinstance(spec, UnloadedStageConfig):
        yield context.note(
            f"{OWN_TABLE}.kind",
            f"skipped the keys and checks of `{spec.label}`: `validate` does not run your code; "
            "`rlrun plan` checks them",
        )


def _check_import_path(key: str, import_path: str) -> Iterator[Issue]:
    module, _, name = import_path.rpartition(":")
    file = find_source_file(module)
    if file is None:
        fix = f'install it, or name a file, as in "./file.py:{name}"'
        yield Issue(key, f"no module `{module}` is installed; {fix}")
        return
    if not file.endswith(".py"):
        yield Issue(key, f"skipped looking for `{name}`: `{module}` has no Python source", "note")
        return
    try:
        source = read_source(file)
    except OSError as error:
        yield Issue(key, f"{file}: {str(error.strerror).lower()}{did_you_mean_file(Path(file))}")
    except SyntaxError as error:
        yield Issue(key, f"not valid Python: {error.msg}", file=file, line=error.lineno)
    except UNREADABLE_SOURCE as error:
        yield Issue(key, f"{file} is not valid Python: {error}")
    else:
        if not source.may_define(name):
            hint = did_you_mean(name, source.functions_and_classes)
            yield Issue(key, f"{module} has no function or class `{name}`{hint}")
