"""Translates an RL file, which describes GSPO on a task app."""

from orchestrator.config.issues import Severity
from orchestrator.dialects.key_map import (
    KeyMap,
    is_count,
    keys_in,
    same_value,
    show_value,
)
from orchestrator.dialects.synth import task_app, training
from orchestrator.dialects.synth.task_app import translate_rewards

PROMPTS, GROUP = "rollout.prompts_per_step", "rollout.group_size"
FACTORS = ("training.batch_size", "training.group_size")
PER_BATCH, PER_ITERATION = "rollout.episodes_per_batch", "data.episodes_per_iteration"

POLICIES = ("rollout.policy_config", "policy")
TRAINER_MODES: dict[str, str | None] = {"full": "full", "lora": "lora", "qlora": "qlora"}
# The later spellings are those of an older schema, with [experiment], [reward] and [logging].
MAPPED = {
    "name": "model.label policy.label experiment.name",
    "environment.url": "services.task_url",
    "environment.policy_name": "rollout.policy_name",
    "environment.train.split": "data.split",
    "environment.train.first_seed": "data.seed_start",
    "environment.eval.split": "data.evaluation_split",
    "rollout.concurrency": "rollout.max_concurrent_rollouts",
    "training.checkpoint_every": "logging.save_interval",
    "evaluation.every": "evaluation.every_n_iters evaluation.eval_interval",
}
REQUIRED = {
    "environment.env_name": ("rollout.env_name", "name the task app's environment"),
    "training.learning_rate": (
        "training.learning_rate training.hyperparameters.learning_rate",
        "set it, for example to 5e-6",
    ),
}
IGNORED = {
    "the model being trained is served by the run itself": keys_in(
        POLICIES, "inference_url provider"
    ),
    "every step is logged, to the run folder": [
        "training.log_interval",
        *keys_in(["logging"], "log_interval wandb_project wandb_run_name"),
    ],
    "only synth-ai's hosted service reads it": [
        *keys_in(["training"], "max_accumulated_minibatch async_semaphore_max"),
        *keys_in(["training.weight_sync"], "mode direct verify_every_k"),
    ],
    "a task app is found by its URL": ["environment.task_app_id"],
    "it is only a description": ["experiment.description"],
}


def translate_rl(key_map: KeyMap) -> None:
    key_map.put("environment", {"kind": "synth_task_app", "train": {}})
    key_map.sources["environment"] = "services"
    _model(key_map)
    _algorithm(key_map)
    for native, keys in MAPPED.items():
        key_map.copy(native, *keys.split())
    for native, (keys, fix) in REQUIRED.items():
        key_map.require(native, *keys.split(), fix=fix)
    for reason, ignored in IGNORED.items():
        key_map.ignore(ignored, reason)
    _batch_size(key_map)
    _steps(key_map)
    _turns(key_map)
    training.translate_compute(key_map)
    training.translate_topology(key_map)
    _sampling(key_map)
    task_app.report_unsupported_sampling(key_map, POLICIES)
    task_app.forward_vision(key_map, POLICIES)
    task_app.forward_to_app(key_map, "environment.env_config", ["rollout.env_config"])
    task_app.forward_to_app(key_map, "environment.policy_config", ["rollout.policy_config"])
    translate_rewards(key_map)
    _weight_sync(key_map)
    _evaluation_size(key_map)


def _model(key_map: KeyMap) -> None:
    # synth-ai submits only what [model] names, so that comes first.
    names = keys_in(["policy"], "model_name source model")
    training.translate_model(key_map, "model.base", "model.source", *names, f"{POLICIES[0]}.model")
    training.translate_adapter(
        key_map, dict.fromkeys(keys_in(["model", "policy"], "trainer_mode"), TRAINER_MODES)
    )
    key_map.boolean("model.supports_vision")
    key_map.ignore("model.supports_vision", "a model that sees is shown the task app's images")


def _algorithm(key_map: KeyMap) -> None:
    key_map.expect_job_kind("algorithm.type", "online")
    key_map.expect_job_kind("algorithm.method", "policy_gradient")
    keys = ("algorithm.variety", "training.algorithm")
    if key_map.require("algorithm.name", *keys, fix='set it to "gspo"') is None:
        key_map.put("algorithm.name", "gspo")
    key_map.warn_ignored(
        ["training.hyperparameters.gamma"], "rewards are not discounted", neutral=[1]
    )
    key_map.warn_ignored(
        ["training.hyperparameters.clip_epsilon"],
        "each algorithm has its own clip range",
        "set `algorithm.clip_low` and `algorithm.clip_high` in the native config",
    )


def _batch_size(key_map: KeyMap) -> None:
    """A file may state the size of a step's batch in several ways, which must agree."""
    prompts = key_map.require(PROMPTS, FACTORS[0], fix="set how many prompts a step has")
    group = key_map.require(GROUP, FACTORS[1], fix="set how many rollouts a prompt gets")
    per_batch, per_iteration = key_map.count(PER_BATCH), key_map.count(PER_ITERATION)
    batches = key_map.count("rollout.batches_per_step") or 1
    key_map.ignore([PER_BATCH, PER_ITERATION], "a step has batch_size x group_size episodes")
    key_map.warn_ignored(
        ["rollout.batches_per_step"],
        "a step samples one batch",
        "set it to 1, and raise `training.batch_size` for larger steps",
        neutral=[1],
        unless_set=[PROMPTS],
    )
    if not (is_count(prompts) and is_count(group)):
        return
    size = prompts * group

    def report(key: str, problem: str, is_error: bool) -> None:
        message = (
            f"is {key_map.get(key)}, {problem} batch_size x group_size = {prompts} x {group} = "
            f"{size}, which is what a step samples; set it to {size}, or change those two"
        )
        severity: Severity = "error" if is_error else "warning"
        key_map.report(key, message, severity, related=FACTORS, unless_set=[PROMPTS, GROUP])

    if per_batch and per_batch != size:
        # Many files count prompts here, so a small number is not always a mistake.
        is_error = per_batch < group and prompts not in (per_batch, per_batch * batches)
        report(
            PER_BATCH, f"less than one group of {group}, let alone" if is_error else "not", is_error
        )
    if per_iteration and per_iteration not in (size, size * batches):
        is_error = per_iteration < size
        report(PER_ITERATION, "less than" if is_error else "more than", is_error)


def _steps(key_map: KeyMap) -> None:
    native, keys = "training.steps", ("training.iterations_per_epoch", "training.num_epochs")
    iterations, epochs = map(key_map.count, keys)
    if iterations:
        key_map.put(native, iterations * (epochs or 1), *key_map.given(*keys))
    elif key_map.get(keys[0]) is None:
        key_map.report_missing(keys[0], native, "set it, or the native default applies", "warning")
    key_map.ignore(keys[1], f"there is no `{keys[0]}` to multiply it by")
    key_map.warn_ignored(
        ["training.num_episodes"], "a run's length is given in steps", unless_set=[native]
    )
    # An iteration is one update at the stated rate; natively, gspo makes four and the rate decays.
    key_map.put("training.updates_per_step", 1)
    key_map.put("training.schedule", "constant")
    key_map.warn_ignored(
        ["training.gradient_accumulation_steps"],
        "each step's whole batch makes one update",
        "set it to 1, and raise `training.batch_size` for larger updates",
        neutral=[1],
        unless_set=[PROMPTS, "training.updates_per_step"],
    )


def _turns(key_map: KeyMap) -> None:
    native, ops = "rollout.max_turns", keys_in(["rollout", "training"], "ops")
    stated = key_map.given(
        *keys_in(["rollout", "training", *POLICIES], "max_turns"), "training.max_steps_per_episode"
    )
    # One ["agent", "env"] is the pattern of each turn; more spell the turns out.
    stated |= {key: n for key, n in task_app.turns_in_ops(key_map, ops).items() if n > 1}
    key_map.report_conflict(key_map.given(*ops), "error", unless_set=[native])
    if stated:
        key_map.put(native, key_map.first_of(native, stated))
    else:
        key_map.report_missing(native, native, "set it, or an episode has one turn", "warning")
    key_map.ignore(ops, "model and environment always take turns")


def _sampling(key_map: KeyMap) -> None:
    engine = "topology.engine"
    uses_vllm = key_map.native_value(engine) == "vllm" and not key_map.is_overridden(engine)
    for name, spellings, default in task_app.SAMPLING:
        native, keys = f"rollout.{name}", keys_in(POLICIES, spellings)
        is_truncating = all(type(p) is float and 0 < p < 1 for p in key_map.given(*keys).values())
        if name == "top_p" and uses_vllm and is_truncating:
            reason = "vLLM's logprobs after this cut cannot be trained on"
            key_map.warn_ignored(keys, reason, "set it to 1", unless_set=[native])
            key_map.put(native, 1.0)
        else:  # a cut biases the gradient, so it is made only where the source asks for one
            key_map.copy(native, *keys, default=1.0 if name == "top_p" else default)


def _weight_sync(key_map: KeyMap) -> None:
    always = "new weights reach the sampler after every step"
    enable, targets = keys_in(["training.weight_sync"], "enable targets")
    if key_map.boolean(enable) is False:
        key_map.report(enable, "is false, so rollouts would never use what was learnt; write true")
    listed = key_map.get(targets)
    if listed is not None and not (isinstance(listed, list) and "policy" in listed):
        key_map.report(targets, f'is {show_value(listed)}, without the policy; write ["policy"]')
    key_map.ignore([enable, targets], always)
    intervals = keys_in(["training", "training.weight_sync"], "weight_sync_interval")
    unless_set = ["rollout.max_staleness"]
    key_map.report_conflict(key_map.given(*intervals), "warning", unless_set)
    key_map.warn_ignored(intervals, always, "set it to 1", neutral=[1], unless_set=unless_set)


def _evaluation_size(key_map: KeyMap) -> None:
    native, seeds_key = "evaluation.instances", "evaluation.seeds"
    seeds = task_app.listed_seeds(key_map, seeds_key)
    stated = key_map.given(native, "data.evaluation_episodes", "evaluation.num_eval_episodes")
    if not stated:
        return
    key, size = next(iter(stated.items()))
    used = min(size, seeds) if seeds and is_count(size) else size
    key_map.put(native, used, *(each for each, value in stated.items() if same_value(value, used)))
    key_map.ignore(stated, f"the size of the evaluation is {show_value(used)}")
    others = {each: f"is {show_value(value)}" for each, value in stated.items() if value != size}
    if seeds and seeds != size:
        others[seeds_key] = f"has {seeds} entries"
    if is_count(size) and others:
        against = " and ".join(f"`{each}` {says}" for each, says in others.items())
        message = f"is {size}, but {against}, so {used} tasks are evaluated; make them equal"
        key_map.report(
            key, message, "warning", related=others, unless_set=[native, "environment.eval"]
        )
