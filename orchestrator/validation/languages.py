"""The patterns, schemas and templates inside a config, each tried by its own compiler."""

import re
from collections.abc import Iterator
from functools import lru_cache

from orchestrator.config.graders import JsonGraderConfig, JudgeGraderConfig, RegexGraderConfig
from orchestrator.config.issues import Issue
from orchestrator.config.run import Config
from orchestrator.data.prompts import row_template
from orchestrator.errors import InputError


def language_faults(config: Config) -> Iterator[Issue]:
    if config.model.chat_template and (fault := _template_fault(config.model.chat_template)):
        yield Issue("model.chat_template", fault)
    for key, graders in config.grader_lists():
        for number, grader in enumerate(graders):
            if isinstance(grader, JudgeGraderConfig):
                where = "rubric"
            elif isinstance(grader, RegexGraderConfig):
                where = "pattern"
            elif isinstance(grader, JsonGraderConfig) and grader.json_schema:
                where = "json_schema"
            else:
                continue
            if fault := _grader_fault(where, grader.model_dump_json()):
                yield Issue(f"{key}.{number}.{where}", fault)


@lru_cache(maxsize=64)
def _grader_fault(key: str, settings: str) -> str | None:
    """Each grader's library is imported only for a config that uses it."""
    try:
        if key == "rubric":
            row_template(JudgeGraderConfig.model_validate_json(settings).rubric, key)
        elif key == "pattern":
            from orchestrator.graders.regex import RegexGrader

            RegexGrader(RegexGraderConfig.model_validate_json(settings))
        else:
            from orchestrator.graders.json import JsonGrader

            JsonGrader(JsonGraderConfig.model_validate_json(settings))
    except InputError as error:
        return str(error)
    return None


@lru_cache(maxsize=8)
def _template_fault(source: str) -> str | None:
    from jinja2 import Environment, TemplateSyntaxError

    # transformers adds a tag that marks the assistant's tokens.
    for tag, stand_in in (("endgeneration", "endwith"), ("generation", "with")):
        source = re.sub(rf"(\{{%[-+]?\s*){tag}\b", rf"\1{stand_in}", source)
    try:
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    except TemplateSyntaxError as error:
        return f"is not valid Jinja: {error.message} (its line {error.lineno})"
    except RecursionError:
        return "is not valid Jinja: it nests too deeply"
    return None
