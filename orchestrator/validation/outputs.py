"""Checks each `stage:NAME`: that the stage exists, makes the right thing, and runs in time."""

from collections.abc import Iterator

from orchestrator.config.checks import CheckContext, Purpose
from orchestrator.config.environment import RowsConfig
from orchestrator.config.issues import Issue
from orchestrator.config.kind import OutputReference
from orchestrator.config.run import Config
from orchestrator.config.section import Product, referenced_stage
from orchestrator.config.stages import UnloadedStageConfig
from orchestrator.errors import closest_match
from orchestrator.store.outputs import not_saved
from orchestrator.validation.context import RunContext

WORDS = {Product.POLICY: "a policy", Product.REWARD_MODEL: "a reward model", Product.ROWS: "rows"}


def check_producers(run: RunContext) -> Iterator[Issue]:
    if not run.trains:
        return
    stages = {each.name: each for each in run.config.resolved_stages if run.config.stages}
    for key, reference in run.config.needs.outputs.items():
        wanted = " or ".join(WORDS[each] for each in reference.products)
        if (producer := stages.get(reference.stage)) is None:
            meant = closest_match(reference.stage, stages)
            fix = (
                f"; did you mean `{meant}`?"
                if meant
                else _candidates(run.config, reference, wanted)
            )
            yield Issue(key, f"no stage is named `{reference.stage}`{fix}", related=("stages",))
        elif (made := producer.spec.produces) not in reference.products:
            if isinstance(producer.spec, UnloadedStageConfig):
                continue
            message = (
                f"needs {wanted}, but `{producer.name}` produces "
                f"{WORDS[made] if made else 'nothing for later stages'}"
                f"{_candidates(run.config, reference, wanted)}"
            )
            yield Issue(key, message, related=(f"stages.{producer.number}.kind",))


def _candidates(config: Config, reference: OutputReference, wanted: str) -> str:
    stages = config.resolved_stages if config.stages else ()
    names = [f"`stage:{each.name}`" for each in stages if each.spec.produces in reference.products]
    return f"; use {' or '.join(names)}" if names else f"; add a stage that produces {wanted}"


def check_order(context: CheckContext) -> Iterator[Issue]:
    """An evaluation can wait for a later stage, but a stage's own work cannot."""
    stage = context.stage
    if context.purpose is not Purpose.TRAIN or stage.number is None:
        return
    not_yet = {each.name for each in context.run.resolved_stages[stage.number :]}
    for key, reference in stage.consumes.items():
        if reference.stage not in not_yet:
            continue
        problem, fix = f"`{reference.stage}` runs after it", "put the stages in the other order"
        if reference.stage == stage.name:
            problem, fix = "that is its own output", "name an earlier stage"
        if not stage.owns(key):
            table = key.partition(".")[0]
            fix += f", or give `{stage.name}` its own value in [stages.{table}]"
        yield context.error(key, f"`{stage.name}` needs `{reference}`, but {problem}; {fix}")
    if not (stage.trains_policy and context.settings.evaluation.every):
        return
    from orchestrator.planning.eval_sets import stages_that_grade

    for name, producers in stages_that_grade(context.settings).items():
        if later := sorted(not_yet.intersection(producers) - {stage.name}):
            message = (
                f"`{name}` is graded by `stage:{later[0]}`, which runs later, so it is not "
                f"evaluated while `{stage.name}` trains"
            )
            report = context.warning if stage.owns("evaluation.every") else context.note
            yield report("evaluation.every", message)


def check_evaluation_rows(context: CheckContext) -> Iterator[Issue]:
    """Held-out tasks are chosen before any stage runs, so that none can train on them."""
    if context.purpose is Purpose.READ:
        return
    for key, reference in context.settings.table_needs.outputs.items():
        if key.endswith(".eval") or (key.startswith("evaluation.") and reference.rows):
            message = (
                "the rows to evaluate on must exist before any stage runs, so that none trains on "
                "them; name a file"
            )
            yield context.error(key, message)
    names = {each.name for each in context.run.resolved_stages}
    for number, each in enumerate(context.settings.environment):
        if not isinstance(each, RowsConfig) or not (producer := referenced_stage(each.train)):
            continue
        has_own_error = context.purpose is Purpose.TRAIN and (
            producer not in names or context.run.stage_named(producer).spec.produces != Product.ROWS
        )
        if not each.for_evaluation().has_tasks and not has_own_error:
            message = (
                f"is required, since `{producer}` does not hold tasks out of a `train` file that "
                f"`{each.label}` could be evaluated on"
            )
            yield context.error(f"environment.{number}.eval", message, "stages")


def check_graders_are_saved(context: CheckContext) -> Iterator[Issue]:
    """`rlrun eval` runs no stages, so validation has looked for their models in an earlier run."""
    if context.purpose is not Purpose.EVALUATE:
        return
    for key, reference in context.settings.table_needs.outputs.items():
        if ".graders." in key:
            yield context.error(key, not_saved(reference))


def check_evaluation_of_policy(context: CheckContext) -> Iterator[Issue]:
    stage = context.stage
    if stage.spec.produces in (None, Product.POLICY):
        return
    reason = f"`{stage.name}` leaves the policy as it is, so it is not evaluated"
    own = stage.overrides.get("evaluation", ())
    if "gate" in own:
        yield context.error("evaluation.gate", f"{reason}; move this to a stage of kind `evaluate`")
    if "sets" in own and "evaluation" not in stage.spec.unused_sections:
        yield context.warning("evaluation.sets", f"has no effect: {reason}; remove it")


RUN_CHECKS = (check_producers,)
STAGE_CHECKS = (
    check_order,
    check_evaluation_rows,
    check_graders_are_saved,
    check_evaluation_of_policy,
)
