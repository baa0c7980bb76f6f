"""Translates an RL file, which describes GSPO on a task app."""

from orchestrator.config.issues import Severity
from orchestrator.integrations.synth.dialect import task_app, training
from orchestrator.integrations.synth.dialect.key_map import (
    KeyMap,
    is_count,
    keys_in,
    same_value,
    show_value,
)
from orchestrator.integrations.synth.dialect.task_app import translate_rewards

PROMPTS, GROUP = "rollout.prompts_per_step", "rollout.group_size"
FACTORS = ("training.batch_size", "training.group_size")
PER_BATCH, PER_ITERATION = "rollout.episodes_per_batch", "data.episodes_per_iteration"


def _batch_size(ledger: KeyMap) -> None:
    prompts = ledger.require(PROMPTS, FACTORS[0], fix="set how many prompts a step has")
    group = ledger.require(GROUP, FACTORS[1], fix="set how many rollouts a prompt gets")
    per_batch, per_iteration = ledger.count(PER_BATCH), ledger.count(PER_ITERATION)
    batches = ledger.count("rollout.batches_per_step") or 1
    ledger.dismiss([PER_BATCH, PER_ITERATION], "a step has batch_size x group_size episodes")
    ledger.forgo(
        ["rollout.batches_per_step"],
        "a step samples one batch",
        "set it to 1, and raise `training.batch_size` for larger steps",
        idle=[1],
        settled_by=[PROMPTS],
    )
    if not (is_count(prompts) and is_count(group)):
        return
    size = prompts * group

    def report(key: str, fault: str, is_firm: bool) -> None:
        message = (
            f"is {ledger.get(key)}, {fault} batch_size x group_size = {prompts} x {group} = "
            f"{size}, which is what a step samples; set it to {size}, or change those two"
        )
        severity: Severity = "error" if is_firm else "warning"
        ledger.report(key, message, severity, related=FACTORS, settled_by=[PROMPTS, GROUP])

    if per_batch and per_batch != size:
        # Many files count prompts here, which is an innocent reading of a small number.
        is_firm = per_batch < group and prompts not in (per_batch, per_batch * batches)
        report(
            PER_BATCH, f"less than one group of {group}, let alone" if is_firm else "not", is_firm
        )
    if per_iteration and per_iteration not in (size, size * batches):
        is_firm = per_iteration < size
        report(PER_ITERATION, "less than" if is_firm else "more than", is_firm)


def _steps(ledger: KeyMap) -> None:
    native, keys = "training.steps", ("training.iterations_per_epoch", "training.num_epochs")
    iterations, epochs = map(ledger.count, keys)
    if iterations:
        ledger.put(native, iterations * (epochs or 1), *ledger.given(*keys))
    elif ledger.get(keys[0]) is None:
        ledger.report_missing(keys[0], native, "set it, or the native default applies", "warning")
    ledger.dismiss(keys[1], f"there is no `{keys[0]}` to multiply it by")
    ledger.forgo(["training.num_episodes"], "a run's length is given in steps", settled_by=[native])
    # An iteration is one update at the stated rate; natively, gspo makes four and the rate decays.
    ledger.put("training.updates_per_step", 1)
    ledger.put("training.schedule", "constant")
    ledger.forgo(
        ["training.gradient_accumulation_steps"],
        "each step's whole batch makes one update",
        "set it to 1, and raise `training.batch_size` for larger updates",
        idle=[1],
        settled_by=[PROMPTS, "training.updates_per_step"],
    )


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
DISMISSED = {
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


def translate_rl(ledger: KeyMap) -> None:
    ledger.put("environment", {"kind": "synth_task_app", "train": {}})
    ledger.sources["environment"] = "services"
    _model(ledger)
    _algorithm(ledger)
    for native, keys in MAPPED.items():
        ledger.take(native, *keys.split())
    for native, (keys, fix) in REQUIRED.items():
        ledger.require(native, *keys.split(), fix=fix)
    for reason, dismissed in DISMISSED.items():
        ledger.dismiss(dismissed, reason)
    _batch_size(ledger)
    _steps(ledger)
    _turns(ledger)
    training.translate_compute(ledger)
    training.translate_topology(ledger)
    _sampling(ledger)
    task_app.report_unsupported_sampling(ledger, POLICIES)
    task_app.forward_to_app(ledger, "environment.env_config", ["rollout.env_config"])
    task_app.forward_to_app(ledger, "environment.policy_config", ["rollout.policy_config"])
    translate_rewards(ledger)
    _weight_sync(ledger)
    _evaluation_size(ledger)


def _model(ledger: KeyMap) -> None:
    # synth-ai submits only what [model] names, so that comes first.
    names = keys_in(["policy"], "model_name source model")
    training.translate_model(ledger, "model.base", "model.source", *names, f"{POLICIES[0]}.model")
    training.translate_adapter(
        ledger, dict.fromkeys(keys_in(["model", "policy"], "trainer_mode"), TRAINER_MODES)
    )
    ledger.forgo(["model.supports_vision"], "models are given text only", idle=[False])


def _algorithm(ledger: KeyMap) -> None:
    ledger.expect("algorithm.type", "online")
    ledger.expect("algorithm.method", "policy_gradient")
    keys = ("algorithm.variety", "training.algorithm")
    if ledger.require("algorithm.name", *keys, fix='set it to "gspo"') is None:
        ledger.put("algorithm.name", "gspo")
    ledger.forgo(["training.hyperparameters.gamma"], "rewards are not discounted", idle=[1])
    ledger.forgo(
        ["training.hyperparameters.clip_epsilon"],
        "each algorithm has its own clip range",
        "set `algorithm.clip_low` and `algorithm.clip_high` in the native config",
    )


def _turns(ledger: KeyMap) -> None:
    native, ops = "rollout.max_turns", keys_in(["rollout", "training"], "ops")
    stated = ledger.given(
        *keys_in(["rollout", "training", *POLICIES], "max_turns"), "training.max_steps_per_episode"
    )
    # One ["agent", "env"] is the pattern of each turn; more spell the turns out.
    stated |= {key: n for key, n in task_app.turns_in_ops(ledger, ops).items() if n > 1}
    ledger.compare(ledger.given(*ops), "error", settled_by=[native])
    if stated:
        ledger.put(native, ledger.choose(native, stated))
    else:
        ledger.report_missing(native, native, "set it, or an episode has one turn", "warning")
    ledger.dismiss(ops, "model and environment always take turns")


def _sampling(ledger: KeyMap) -> None:
    engine = "topology.engine"
    uses_vllm = ledger.written(engine) == "vllm" and not ledger.is_overridden(engine)
    for name, spellings, default in task_app.SAMPLING:
        native, keys = f"rollout.{name}", keys_in(POLICIES, spellings)
        is_sound = all(type(p) is float and 0 < p < 1 for p in ledger.given(*keys).values())
        if name == "top_p" and uses_vllm and is_sound:
            reason = "vLLM's logprobs after this cut can't be trained on"
            ledger.forgo(keys, reason, "set it to 1", settled_by=[native])
            ledger.put(native, 1.0)
        else:  # a cut biases the gradient, so it is made only where the source asks for one
            ledger.take(native, *keys, default=1.0 if name == "top_p" else default)


def _weight_sync(ledger: KeyMap) -> None:
    always = "new weights reach the sampler after every step"
    enable, targets = keys_in(["training.weight_sync"], "enable targets")
    if ledger.switch(enable) is False:
        ledger.report(enable, "is false, so rollouts would never use what was learnt; write true")
    listed = ledger.get(targets)
    if listed is not None and not (isinstance(listed, list) and "policy" in listed):
        ledger.report(targets, f'is {show_value(listed)}, without the policy; write ["policy"]')
    ledger.dismiss([enable, targets], always)
    intervals = keys_in(["training", "training.weight_sync"], "weight_sync_interval")
    settled_by = ["rollout.max_staleness"]
    ledger.compare(ledger.given(*intervals), "warning", settled_by)
    ledger.forgo(intervals, always, "set it to 1", idle=[1], settled_by=settled_by)


def _evaluation_size(ledger: KeyMap) -> None:
    native, seeds_key = "evaluation.instances", "evaluation.seeds"
    seeds = task_app.listed_seeds(ledger, seeds_key)
    stated = ledger.given(native, "data.evaluation_episodes", "evaluation.num_eval_episodes")
    if not stated:
        return
    key, size = next(iter(stated.items()))
    used = min(size, seeds) if seeds and is_count(size) else size
    ledger.put(native, used, *(each for each, value in stated.items() if same_value(value, used)))
    ledger.dismiss(stated, f"the size of the evaluation is {show_value(used)}")
    others = {each: f"is {show_value(value)}" for each, value in stated.items() if value != size}
    if seeds and seeds != size:
        others[seeds_key] = f"has {seeds} entries"
    if is_count(size) and others:
        against = " and ".join(f"`{each}` {says}" for each, says in others.items())
        message = f"is {size}, but {against}, so {used} tasks are evaluated; make them equal"
        ledger.report(
            key, message, "warning", related=others, settled_by=[native, "environment.eval"]
        )
