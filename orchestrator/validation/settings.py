"""Checks the settings of tasks, evaluation, the loss and the sandbox against each other."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.config.checks import Access, CheckContext, Purpose, requires
from orchestrator.config.environment import RemoteConfig, RowsConfig
from orchestrator.config.graders import ADD_A_MEASURE, RESERVED_NAMES, without_relative
from orchestrator.config.issues import Issue
from orchestrator.config.keys import join_key, leaves
from orchestrator.config.sandbox import IMAGE_KEYS
from orchestrator.config.section import Section
from orchestrator.config.settings import grader_weights
from orchestrator.errors import InputError, did_you_mean
from orchestrator.records import grader_of
from orchestrator.redaction import redact, redact_data
from orchestrator.store.layout import RUN_FILE
from orchestrator.validation.context import RunContext
from orchestrator.wording import either

BACKEND = "sandbox.backend"
BACKENDS_BY_KEY = {
    "preload": ("local",),
    "image": ("container", "prime", "collimate"),
    "runtime": ("container",),
    "build_timeout_s": ("container", "prime", "collimate"),
    "urls": ("collimate",),
    "gateway": ("collimate",),
    "template": ("collimate",),
    "api_key_env": ("prime", "collimate"),
    "lifetime_minutes": ("prime",),
    "python": ("container", "prime", "collimate"),
}
REQUIRED_BY_BACKEND = {"container": ("image",), "collimate": ("urls",)}


def duplicate_names(names: Iterable[tuple[str, str | None]], what: str) -> Iterator[Issue]:
    """Takes pairs of a key and the name that it gives."""
    first_key: dict[str | None, str] = {}
    for key, name in names:
        if first_key.setdefault(name, key) != key:
            message = f"two {what} are named `{name}`; give each its own `name`"
            yield Issue(key, message, related=(first_key[name],))


def check_names(context: CheckContext) -> Iterator[Issue]:
    environments, sets = context.settings.environment, context.settings.evaluation.sets
    names = [(f"environment.{n}.name", each.label) for n, each in enumerate(environments)]
    names += [(f"evaluation.sets.{n}.name", each.name) for n, each in enumerate(sets)]
    yield from duplicate_names(names, "environments or evaluation sets")
    for number, environment in enumerate(environments):
        for index, grader in enumerate(environment.graders if environment.has_own_reward else ()):
            if grader.name in RESERVED_NAMES:
                message = "is the name of a part of the reward that no grader gives; choose another"
                yield context.error(f"environment.{number}.graders.{index}.name", message)
    for key, graders in context.settings.grader_lists():
        own = ((f"{key}.{n}.name", grader.name) for n, grader in enumerate(graders))
        yield from duplicate_names(own, "graders")


def check_grader_weights(context: CheckContext) -> Iterator[Issue]:
    environments = enumerate(context.settings.environment)
    rewarded = {f"environment.{n}.graders" for n, each in environments if each.has_own_reward}
    for key, graders in context.settings.grader_lists():
        if graders and key not in rewarded and not any(grader.weight for grader in graders):
            message = "every grader has weight 0, so every reward is 0; give one a weight"
            yield context.warning(f"{key}.0.weight", message, key)


def check_relative_graders(context: CheckContext) -> Iterator[Issue]:
    settings = context.settings
    for number, each in enumerate(settings.evaluation.sets):
        for index in (n for n, grader in enumerate(each.graders or ()) if grader.is_relative):
            message = "gives relative scores, which no evaluation uses; choose another grader"
            yield context.error(f"evaluation.sets.{number}.graders.{index}", message)
    relative = {g.name for each in settings.environment for g in each.graders if g.is_relative}
    evaluated = {name for each in settings.set_names for name in grader_weights(settings, each)}
    for key, gate in settings.evaluation.gates():
        if gate.grader and grader_of(gate.grader) in relative - evaluated:
            message = "gives relative scores, which no evaluation uses; choose another grader"
            yield context.error(f"{key}.grader", message, "environment")
    if not (context.trains and context.stage.spec.samples_rollouts):
        return
    if relative and settings.rollout.group_size == 1:
        message = "must be 2 or more, since a relative grader compares a group's rollouts"
        yield context.error("rollout.group_size", message, "environment")
    for number, environment in enumerate(() if settings.evaluation.sets else settings.environment):
        weighted = [each for each in environment.graders if each.weight]
        if weighted and not (environment.has_own_reward or without_relative(weighted)):
            message = f"are all relative, so the run has no measure of gain. {ADD_A_MEASURE}"
            yield context.warning(f"environment.{number}.graders", message, "evaluation.sets")


def check_loss_limits(context: CheckContext) -> Iterator[Issue]:
    algorithm = context.settings.algorithm
    clip, cap = ["clip_low", "clip_high"], ["ratio_cap"]
    used, unused = (cap, [*clip, "dual_clip"]) if algorithm.loss == "cispo" else (clip, cap)
    for name in unused:
        if getattr(algorithm, name) is not None:
            message = f"has no effect on this loss; set `{'` or `'.join(used)}` instead"
            yield context.error(f"algorithm.{name}", message, "algorithm.loss", "algorithm.name")


def check_environments(context: CheckContext) -> Iterator[Issue]:
    for number, environment in enumerate(context.settings.environment):
        key, count = f"environment.{number}", environment.held_out_count
        if isinstance(environment, RowsConfig) and environment.eval and environment.held_out:
            message = "has no effect when `eval` names the rows; remove one of them"
            yield context.error(f"{key}.held_out", message, f"{key}.eval")
        if isinstance(environment, RemoteConfig) and not environment.url:
            message = "a launch needs it; set it, or pass --set environment.url=URL"
            yield context.warning(f"{key}.url", message, blocks_launch=True)
        if count and context.settings.evaluation.skip >= count:
            message = f"leaves none of the {count:,} tasks of `{environment.label}`; lower it"
            yield context.error("evaluation.skip", message, key)


def check_greedy_evaluation(context: CheckContext) -> Iterator[Issue]:
    shared = context.settings.evaluation
    for table, each in shared.measurements():
        for name in ("samples", "top_p"):
            is_inherited = each is not shared and getattr(each, name) == getattr(shared, name)
            if is_inherited and shared.temperature == 0:
                continue  # it is reported for [evaluation]
            if each.temperature == 0 and getattr(each, name) != 1:
                yield context.error(
                    f"{table}.{name}",
                    "has no effect at temperature 0, which always gives the same reply; "
                    f"set {table}.temperature above 0",
                    f"{table}.temperature",
                    "evaluation.temperature",
                )


def check_gates(context: CheckContext) -> Iterator[Issue]:
    settings = context.settings
    sets, related = settings.set_names, ("environment", "evaluation.sets")
    for key, gate in settings.evaluation.gates():
        if (gate.min_reward, gate.max_reward, gate.min_improvement) == (None, None, None):
            message = "has no condition; set `min_reward`, `max_reward` or `min_improvement`"
            yield context.error(key, message)
        if gate.set and gate.set not in sets:
            message = f"no set is named `{gate.set}`{did_you_mean(gate.set, sets)}"
            yield context.error(f"{key}.set", message, *related)
        set_name = gate.set or next(iter(sets), "")
        graders = grader_weights(settings, set_name)
        has_own_parts = any(e.has_own_reward for e in settings.environment if e.label == set_name)
        if gate.grader and graders and not has_own_parts and grader_of(gate.grader) not in graders:
            hint = did_you_mean(gate.grader, graders)
            message = f"`{set_name}` has no grader named `{gate.grader}`{hint}"
            yield context.error(f"{key}.grader", message, *related, f"{key}.set")


def check_gates_have_a_baseline(context: CheckContext) -> Iterator[Issue]:
    """`min_improvement` compares a score with an earlier one on the same set."""
    if context.trains or context.purpose is Purpose.READ:
        return
    stage = context.stage
    for table, gate in context.settings.evaluation.gates():
        if gate.min_improvement is None:
            continue
        key, earlier = f"{table}.min_improvement", context.run.resolved_stages[: stage.number]
        trained = [each.name for each in earlier if each.trains_policy]
        if not trained or context.purpose is not Purpose.TRAIN:
            message = "is ignored, since nothing is trained; use `min_reward`"
            yield context.warning(key, message, "environment")
        elif stage.name:
            from orchestrator.planning.eval_sets import result_set_names

            names = result_set_names(context.run)
            own = names[stage.name].get(gate.set or next(iter(names[stage.name]), ""))
            if not any(own in names[name].values() for name in ("", *trained)):
                message = (
                    "needs an earlier score to compare with, but no earlier stage evaluates this "
                    "set; use `min_reward`"
                )
                yield context.error(key, message, "environment")


def check_sandbox(context: CheckContext) -> Iterator[Issue]:
    sandbox = context.settings.sandbox
    for name, backends in BACKENDS_BY_KEY.items():
        if sandbox.backend not in backends and is_changed(sandbox, name):
            message = f"is only supported when {BACKEND} is {either(backends)}; remove it"
            yield context.error(f"sandbox.{name}", message, BACKEND)
    users = [kind for _, kind in context.settings.kinds() if kind.needs.sandbox]
    has_images = bool(users) and all(kind.has_own_images for kind in users)
    for name in REQUIRED_BY_BACKEND.get(sandbox.backend, ()):
        if not getattr(sandbox, name) and not (has_images and name in IMAGE_KEYS.values()):
            message = f"is required by the `{sandbox.backend}` backend; set it"
            yield context.error(f"sandbox.{name}", message, BACKEND)
    if sandbox.requirements and os.path.isfile(sandbox.requirements):  # noqa: PTH113 (never raises)
        from orchestrator.config.requirements_file import read_requirements

        try:
            read_requirements(Path(sandbox.requirements))
        except InputError as error:
            yield context.error("sandbox.requirements", str(error))
    if sandbox.backend == "subprocess":
        yield context.warning(
            BACKEND,
            "`subprocess` does not isolate, so the model's code can read and change your files; "
            "use `local` or `container` if you can",
        )


def check_collimate(context: CheckContext) -> Iterator[Issue]:
    sandbox = context.settings.sandbox
    if sandbox.backend != "collimate":
        return
    if sandbox.template and sandbox.image:
        message = "cannot be used with `template`; remove one of them"
        yield context.error("sandbox.image", message, "sandbox.template")
    if not (sandbox.template or sandbox.image or sandbox.requirements):
        message = "is required by the `collimate` backend; set it, or an `image` to bake"
        yield context.error("sandbox.template", message, BACKEND)
    for name in ("image", "requirements"):
        if getattr(sandbox, name) and not sandbox.gateway:
            message = "needs a template to be baked, which only Collimate's gateway can do"
            yield context.error(f"sandbox.{name}", message, "sandbox.gateway", BACKEND)
    if sandbox.gateway and not sandbox.api_key_env and context.settings.table_needs.sandbox:
        message = "is required by a gateway; set it to the name of the variable that holds the key"
        yield context.warning("sandbox.api_key_env", message, "sandbox.gateway", blocks_launch=True)


def is_changed(section: Section, name: str) -> bool:
    """Whether the key's value differs from its default."""
    return bool(getattr(section, name) != type(section).model_fields[name].default)


@requires(Access.FILES)
def check_no_secrets(run: RunContext) -> Iterator[Issue]:
    """A run folder keeps its config unredacted in order to resume, so it must hold no secret."""
    document = run.config.model_dump(mode="json", exclude_unset=True)
    if redact_data(document) == document:  # much quicker than redacting each value
        return
    for key, value in leaves(document):
        if not _holds_secret(value):
            continue
        # Refusing to resume a run whose folder already has the secret would protect nothing.
        is_saved_config = run.path.is_file() and (run.path.parent / RUN_FILE).exists()
        if not (is_saved_config and _holds_secret(run.path.read_text(errors="replace"))):
            message = (
                f"holds a secret from the environment ({redact(value):.80}), which the run folder "
                "would keep; leave it out, and read the variable where it is needed"
            )
            yield Issue(join_key(key), message)


def _holds_secret(value: object) -> bool:
    # A path is let through, since a folder may happen to be named like a variable's value.
    return isinstance(value, str) and not value.startswith("/") and redact(value) != value


RUN_CHECKS = (check_no_secrets,)
STAGE_CHECKS = (
    check_names,
    check_grader_weights,
    check_relative_graders,
    check_loss_limits,
    check_environments,
    check_greedy_evaluation,
    check_gates,
    check_gates_have_a_baseline,
    check_sandbox,
    check_collimate,
)
