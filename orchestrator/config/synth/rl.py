"""RL files: GSPO on a task app."""

from orchestrator.config.synth import models, placement, task_app
from orchestrator.config.synth.batches import batch, steps
from orchestrator.config.synth.ledger import Ledger, is_count, same, show, within
from orchestrator.config.synth.rewards import training_rewards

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
    "the model being trained is served by the run itself": within(
        POLICIES, "inference_url provider"
    ),
    "every step is logged, to the run folder": [
        "training.log_interval",
        *within(["logging"], "log_interval wandb_project wandb_run_name"),
    ],
    "only synth-ai's hosted service reads it": [
        *within(["training"], "max_accumulated_minibatch async_semaphore_max"),
        *within(["training.weight_sync"], "mode direct verify_every_k"),
    ],
    "a task app is found by its URL": ["environment.task_app_id"],
    "it is only a description": ["experiment.description"],
}


def translate_rl(ledger: Ledger) -> None:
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
    batch(ledger)
    steps(ledger)
    _turns(ledger)
    placement.compute(ledger)
    placement.topology(ledger)
    _sampling(ledger)
    task_app.unsupported_policy(ledger, POLICIES)
    task_app.forward(ledger, "environment.env_config", ["rollout.env_config"])
    task_app.forward(ledger, "environment.policy_config", ["rollout.policy_config"])
    training_rewards(ledger)
    _weight_sync(ledger)
    _evaluation_size(ledger)


def _model(ledger: Ledger) -> None:
    # synth-ai submits only what [model] names, so that comes first.
    names = within(["policy"], "model_name source model")
    models.trained_model(ledger, "model.base", "model.source", *names, f"{POLICIES[0]}.model")
    models.adapter(
        ledger, dict.fromkeys(within(["model", "policy"], "trainer_mode"), TRAINER_MODES)
    )
    ledger.forgo(["model.supports_vision"], "models are given text only", idle=[False])


def _algorithm(ledger: Ledger) -> None:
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


def _turns(ledger: Ledger) -> None:
    native, ops = "rollout.max_turns", within(["rollout", "training"], "ops")
    stated = ledger.given(
        *within(["rollout", "training", *POLICIES], "max_turns"), "training.max_steps_per_episode"
    )
    # One ["agent", "env"] is the pattern of each turn; more spell the turns out.
    stated |= {key: n for key, n in task_app.turns_in_ops(ledger, ops).items() if n > 1}
    ledger.compare(ledger.given(*ops), "error", settled_by=[native])
    if stated:
        ledger.put(native, ledger.choose(native, stated))
    else:
        ledger.report_missing(native, native, "set it, or an episode has one turn", "warning")
    ledger.dismiss(ops, "model and environment always take turns")


def _sampling(ledger: Ledger) -> None:
    engine = "topology.engine"
    uses_vllm = ledger.written(engine) == "vllm" and not ledger.is_overridden(engine)
    for name, spellings, default in task_app.SAMPLING:
        native, keys = f"rollout.{name}", within(POLICIES, spellings)
        is_sound = all(type(p) is float and 0 < p < 1 for p in ledger.given(*keys).values())
        if name == "top_p" and uses_vllm and is_sound:
            reason = "vLLM's logprobs after this cut can't be trained on"
            ledger.forgo(keys, reason, "set it to 1", settled_by=[native])
            ledger.put(native, 1.0)
        else:  # a cut biases the gradient, so it is made only where the source asks for one
            ledger.take(native, *keys, default=1.0 if name == "top_p" else default)


def _weight_sync(ledger: Ledger) -> None:
    always = "new weights reach the sampler after every step"
    enable, targets = within(["training.weight_sync"], "enable targets")
    if ledger.switch(enable) is False:
        ledger.report(enable, "is false, so rollouts would never use what was learnt; write true")
    listed = ledger.get(targets)
    if listed is not None and not (isinstance(listed, list) and "policy" in listed):
        ledger.report(targets, f'is {show(listed)}, without the policy; write ["policy"]')
    ledger.dismiss([enable, targets], always)
    intervals = within(["training", "training.weight_sync"], "weight_sync_interval")
    settled_by = ["rollout.max_staleness"]
    ledger.compare(ledger.given(*intervals), "warning", settled_by)
    ledger.forgo(intervals, always, "set it to 1", idle=[1], settled_by=settled_by)


def _evaluation_size(ledger: Ledger) -> None:
    native, seeds_key = "evaluation.instances", "evaluation.seeds"
    seeds = task_app.listed_seeds(ledger, seeds_key)
    stated = ledger.given(native, "data.evaluation_episodes", "evaluation.num_eval_episodes")
    if not stated:
        return
    key, size = next(iter(stated.items()))
    used = min(size, seeds) if seeds and is_count(size) else size
    ledger.put(native, used, *(each for each, value in stated.items() if same(value, used)))
    ledger.dismiss(stated, f"the size of the evaluation is {show(used)}")
    others = {each: f"is {show(value)}" for each, value in stated.items() if value != size}
    if seeds and seeds != size:
        others[seeds_key] = f"has {seeds} entries"
    if is_count(size) and others:
        against = " and ".join(f"`{each}` {says}" for each, says in others.items())
        message = f"is {size}, but {against}, so {used} tasks are evaluated; make them equal"
        ledger.report(
            key, message, "warning", related=others, settled_by=[native, "environment.eval"]
        )
