"""Translates the TOML of prime-rl's `rl` command, in its present form and in earlier ones."""

from typing import Any

from orchestrator.config.keys import join_key
from orchestrator.dialects import peer
from orchestrator.dialects.peer import NoEqual, PeerKeyMap, distinct_names
from orchestrator.dialects.source import refuse

SAMPLING, EVAL, OPTIM = "orchestrator.train.sampling", "orchestrator.eval", "trainer.optim"
LORA, SCHEDULER = "trainer.model.lora", "trainer.scheduler"
TEACHER = "orchestrator.algo.teacher"
TRAIN_LISTS = ("orchestrator.train.source", "orchestrator.train.env", "orchestrator.env")
EVAL_LISTS = (f"{EVAL}.source", f"{EVAL}.env")
LISTS = (*TRAIN_LISTS, *EVAL_LISTS)

DEFAULTS: dict[str, Any] = {
    "model.name": "Qwen/Qwen3-0.6B", "orchestrator.seq_len": 2048, "orchestrator.batch_size": 128,
    "orchestrator.group_size": 1, "orchestrator.max_off_policy_steps": 8,
    "orchestrator.algo.type": "grpo", "trainer.loss.type": "default",
    f"{SAMPLING}.temperature": 1.0,
    f"{OPTIM}.type": "adamw", f"{OPTIM}.lr": 1e-6, f"{OPTIM}.weight_decay": 0.01,
    f"{OPTIM}.max_norm": 1.0, f"{OPTIM}.betas1": 0.9, f"{OPTIM}.betas2": 0.999,
    f"{SCHEDULER}.type": "constant", f"{SCHEDULER}.warmup_steps": 10,
    f"{SCHEDULER}.decay_steps": 10, f"{LORA}.rank": 16, f"{LORA}.alpha": 32.0,
    f"{EVAL}.interval": 100,
    "deployment.gpus_per_node": 8, "deployment.num_train_gpus": 1, "deployment.num_infer_gpus": 1,
    "deployment.num_infer_replicas": 1, "monitors.wandb.project": "prime-rl",
}  # fmt: skip
# prime-rl limits an episode only by its tokens.
UNLIMITED_TURNS = 100

NO_EQUAL = {
    "orchestrator.algo.sampling.source": NoEqual("the policy samples", ["policy"], "error"),
    "orchestrator.token_batch_size": NoEqual("a batch is a number of rollouts", (), "error"),
    "orchestrator.training_mode": NoEqual("only RL can be imported", ["rl"], "error"),
    "trainer.data.fake trainer.model.debug": NoEqual("it is for debugging", severity="error"),
    "orchestrator.algo.length_penalty orchestrator.advantage": NoEqual(
        "advantages are rewards less their group's mean; see algorithm.overlong_penalty"
    ),
    "orchestrator.buffer orchestrator.filters": NoEqual(
        "see rollout.curriculum and algorithm.dynamic_sampling"
    ),
    f"{SCHEDULER}.min_lr": NoEqual(peer.NO_LR_FLOOR),
    f"{LORA}.dropout trainer.model.experimental.lora.dropout": NoEqual(peer.NO_DROPOUT),
    "trainer.enable_router_replay trainer.model.freeze_moe_router": NoEqual(
        "the trainer routes tokens itself, and trains the routers with the rest"
    ),
    "trainer.model.quantization inference.vllm.quantization": NoEqual(
        "sampler and trainer use the same unquantized weights"
    ),
    "inference.vllm.rope_scaling inference.model.rope_scaling": NoEqual(
        "edit the config.json of a copy of the model"
    ),
    "model.trust_remote_code trainer.model.trust_remote_code": NoEqual(
        "only a model that transformers itself has can be loaded"
    ),
    "tokenizer.name": NoEqual("the tokenizer is that of model.base", ()),
    "orchestrator.renderer.thinking_retention": NoEqual("the chat template decides", ["template"]),
    "orchestrator.tasks_per_minute": NoEqual("limit the episodes with rollout.concurrency"),
    "resume ckpt.resume_step": NoEqual("prime-rl's checkpoints cannot be resumed"),
    "monitors.prime": NoEqual("the only trackers are W&B and TensorBoard"),
}
IGNORED = {
    "the trainer chooses how to use memory, kernels and devices": """
        trainer.model.attn trainer.model.compile trainer.model.ac* trainer.model.*offload
        trainer.model.reshard_after_forward trainer.model.dp_replicate trainer.model.ep*
        trainer.model.cp* trainer.model.tp trainer.model.deepep_* trainer.model.impl
        trainer.model.*_dtype trainer.model.moe_* trainer.model.fused_lm_head_* trainer.gc
        trainer.model.index_cache trainer.model.conversion_dir trainer.model.liger_kernel
        trainer.matmul_precision trainer.dist_timeout_seconds orchestrator.num_train_workers
        orchestrator.pad_to_multiple_of orchestrator.micro_batch_size
    """,
    "rlrun starts and configures the sampler itself; see [topology]": """
        inference *weight_broadcast *rollout_transport orchestrator.client orchestrator.model.client
        orchestrator.model.lora orchestrator.lora_name orchestrator.concurrency deployment
        orchestrator.oversampling_factor orchestrator.max_inflight_rollouts
        orchestrator.max_concurrent
    """,
    "rlrun starts its own processes": "*.env_server_base_port *.serve slurm dry_run bench",
    "a run has the variables of the shell that starts it; see environment.pass_env": "*env_vars",
    "every step and rollout is logged to the run folder": """
        log *.log monitors *.monitors wandb *.wandb *.heartbeat trainer.metrics_server
        trainer.*_path trainer.enable_token_export orchestrator.*inference_metrics*
    """,
    "the run folder holds the checkpoints, and `rlrun resume` continues from them": """
        *output_dir run.dir clean* ckpt *.ckpt *.resume
    """,
    "prompts are rendered, and replies read, by the model's own chat template": """
        orchestrator.renderer orchestrator.use_token_client orchestrator.use_renderer
    """,
    "the model's own config says whether it sees, and where its vision tower is": """
        model.vlm *.model.vlm
    """,
    "a run evaluates before it trains, and after": f"""
        {EVAL}.skip_first_step {EVAL}.retrigger_on_resume {EVAL}.eval_base_model
    """,
    peer.UNUSED: f"{SCHEDULER} {OPTIM}.mu {OPTIM}.momentum {OPTIM}.nesterov orchestrator.algo",
}


def is_prime_rl(document: dict[str, Any]) -> bool:
    return any(isinstance(document.get(name), dict) for name in ("orchestrator", "trainer"))


def with_nulls(value: Any) -> Any:
    """TOML has no null, so prime-rl writes "None"."""
    if isinstance(value, dict):
        return {key: with_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_nulls(item) for item in value]
    return (None if value == "None" else str(value)) if isinstance(value, str) else value


def translate_prime_rl(keys: PeerKeyMap) -> None:
    if not is_prime_rl(keys.source):
        message = "has neither [orchestrator] nor [trainer]; only the config of `rl` is imported"
        refuse(keys.origin.locate(()), message)
    key = keys.spelling("run.name", "monitors.wandb.name", "wandb.name")
    keys.write("name", keys.label(key), key)
    keys.write("seed", keys.whole("orchestrator.seed"), "orchestrator.seed")
    _model(keys)
    _algorithm(keys)
    _sampling(keys)
    _optimizer(keys)
    _schedule(keys)
    _environments(keys)
    _placement(keys)
    _tracking(keys)
    keys.check_equals(NO_EQUAL)
    keys.ignore_rest(IGNORED)


def _shared(keys: PeerKeyMap, name: str) -> str:
    """A setting that is given for the whole run, or for its processes."""
    return keys.spelling(name, f"trainer.{name}", f"orchestrator.{name}")


def _model(keys: PeerKeyMap) -> None:
    key = _shared(keys, "model.name")
    keys.write("model.base", keys.model(keys.text(key)), key)
    key = _shared(keys, "model.vlm.freeze_vision_encoder")
    if (is_frozen := keys.flag(key)) is not None:
        keys.write("model.train_vision", not is_frozen, key)
    key = _shared(keys, "tokenizer.chat_template")
    if template := keys.text(key):
        keys.write("model.chat_template", template if "{" in template else keys.path(template), key)
    renderer, own = "orchestrator.renderer", ("name", "thinking_retention", "pool_size")
    options = (name for name in keys.table(renderer) or () if not name.endswith("_parser"))
    for name in (name for name in options if name not in own):
        key = join_key(("orchestrator", "renderer", name))
        keys.write(
            join_key(("model", "chat_template_kwargs", name)), keys.table(renderer)[name], key
        )
    lora = next(iter(keys.given(LORA, "trainer.model.experimental.lora")), None)
    if lora:
        rank, alpha = (
            keys.spelling(f"{LORA}.{name}", f"{lora}.{name}") for name in ("rank", "alpha")
        )
        keys.write("model.lora.rank", keys.positive(rank), rank)
        keys.write("model.lora.alpha", keys.number(alpha), alpha)
        for name in ("target_modules", "modules_to_save"):
            keys.lora_modules(f"model.lora.{name}", f"{lora}.{name}")


def _algorithm(keys: PeerKeyMap) -> None:
    key = "orchestrator.algo.type"
    if keys.text(key) == "opd":
        _teacher(keys, key)
    else:
        advantage = keys.choice(key, {"grpo": "centered", "opd": None}, "algorithm")
        keys.write("algorithm.advantage", advantage, key)
    keys.write("algorithm.aggregation", "token_mean")
    key = "trainer.loss.type"
    if keys.choice(key, dict.fromkeys(("default", "ipo"), True), "loss"):
        instead = (
            "prime-rl masks tokens whose probability has moved far from the sampler's, adds a "
            "squared log-ratio, and leaves zero advantages out of its mean; here the same "
            "importance weights are capped at algorithm.importance_cap"
        )
        keys.unsupported(key, instead)
    for name in keys.entries("trainer.loss"):
        keys.mark_unsupported(join_key(("trainer", "loss", name)), "the loss is not prime-rl's")


def _teacher(keys: PeerKeyMap, algorithm_key: str) -> None:
    keys.put("stages", [{"kind": "distill", "use_rewards": False}], algorithm_key)
    key, native = f"{TEACHER}.base_url", "stages.0.teacher"
    url, *others = keys.texts(key) or [None]
    keys.need(f"{native}.url", url, key, "give the URL of the teacher's server")
    if others:
        keys.unsupported(key, "only the first server is used")
    for own, name in (("model", "name"), ("api_key_env", "api_key_var")):
        keys.write(f"{native}.{own}", keys.text(f"{TEACHER}.{name}"), f"{TEACHER}.{name}")


def _sampling(keys: PeerKeyMap) -> None:
    size_key = "orchestrator.batch_size"
    names = ("group_size", "rollouts_per_example", "rollouts_per_prompt")
    key = keys.spelling(*(f"orchestrator.{name}" for name in names))
    size, group = keys.positive(size_key), keys.positive(key)
    if size % group:
        keys.reject(size_key, f"is {size}, which is no multiple of the group size, {group}")
    keys.write("rollout.prompts_per_step", max(size // group, 1), size_key)
    keys.write("rollout.group_size", group, key)
    key = keys.spelling("orchestrator.seq_len", "seq_len", "trainer.model.seq_len")
    keys.write("rollout.max_total_tokens", total := keys.positive(key), key)
    keys.write("rollout.max_turns", UNLIMITED_TURNS)
    table = next(iter(keys.given(SAMPLING, "orchestrator.sampling")), SAMPLING)
    key = keys.spelling(f"{SAMPLING}.temperature", f"{table}.temperature")
    keys.write("rollout.temperature", keys.number(key), key)
    key = keys.spelling(f"{table}.max_completion_tokens", f"{table}.max_tokens")
    keys.write("rollout.max_new_tokens", min(keys.positive(key) or total, total - 1), key)
    key = f"{table}.extra_body.chat_template_kwargs"
    if options := keys.table(key):
        known = keys.native_value("model.chat_template_kwargs") or {}
        keys.write("model.chat_template_kwargs", known | options, key)
    extra = keys.entries(f"{table}.extra_body")
    for name in (each for each in extra if each != "chat_template_kwargs"):
        keys.unsupported(f"{table}.extra_body.{name}", "the sampler has only what [rollout] has")
    keys.check_equals(
        {
            f"{table}.top_p {table}.repetition_penalty": NoEqual("vLLM samples all tokens", [1]),
            f"{table}.min_tokens": NoEqual("a reply may end at once"),
        }
    )


def _optimizer(keys: PeerKeyMap) -> None:
    key = f"{OPTIM}.type"
    keys.write("training.optimizer", keys.choice(key, {"adamw": "adamw"}, "optimizer"), key)
    for native, name in (
        ("learning_rate", "lr"),
        ("weight_decay", "weight_decay"),
        ("adam_beta1", "betas1"),
        ("adam_beta2", "betas2"),
    ):
        keys.write(f"training.{native}", keys.number(f"{OPTIM}.{name}"), f"{OPTIM}.{name}")
    key = f"{OPTIM}.max_norm"
    keys.write("training.max_grad_norm", 0 if keys.is_null(key) else keys.number(key), key)
    key = "trainer.model.ac"
    keys.write("training.gradient_checkpointing", not keys.is_null(key), key)
    keys.ignore([f"{key}.{name}" for name in keys.entries(key)], "every layer is recomputed")
    for native, unset in (("max_grad_norm", f"{OPTIM}.max_norm"), ("gradient_checkpointing", key)):
        keys.link(f"training.{native}", *[unset] * keys.is_null(unset))


def _schedule(keys: PeerKeyMap) -> None:
    key = _shared(keys, "max_steps")
    keys.write("training.steps", steps := keys.positive(key), key)
    if not steps:
        keys.unsupported(key, "a run has an end; set training.steps")
    key, warmup, decay = (f"{SCHEDULER}.{name}" for name in ("type", "warmup_steps", "decay_steps"))
    schedule = keys.choice(
        key, {name: name for name in ("constant", "linear", "cosine")}, "schedule"
    )
    if schedule in ("linear", "cosine"):
        keys.write("training.warmup_steps", keys.whole(warmup), warmup)
    # Its linear schedule holds the rate, and lowers it only over the last `decay_steps`.
    if schedule == "linear" and keys.whole(warmup) + keys.whole(decay) != steps:
        schedule = "constant"
        if keys.whole(decay):
            keys.unsupported(
                decay, "the rate stays constant, since a decay would span the whole run"
            )
    keys.write("training.schedule", schedule, key, decay)
    key = _shared(keys, "ckpt.interval")
    keys.every("training.checkpoint_every", keys.positive(key), key)
    key = _shared(keys, "ckpt.keep_last")
    keys.write("training.keep_checkpoints", keys.positive(key), key)


def _items(keys: PeerKeyMap, lists: tuple[str, ...]) -> list[str]:
    return [f"{key}.{number}" for key in lists for number in keys.entries(key)]


def _package_key(keys: PeerKeyMap, item: str) -> str:
    return keys.spelling(f"{item}.env.taskset.id", f"{item}.taskset.id", f"{item}.id")


def _arguments(keys: PeerKeyMap, item: str) -> tuple[str, dict[str, Any]]:
    key = next(iter(keys.given(f"{item}.env.taskset", f"{item}.taskset")), f"{item}.args")
    values = keys.table(key) or {}
    return key, {k: v for k, v in values.items() if k != "id" or key.endswith(".args")}


def _environments(keys: PeerKeyMap) -> None:
    items = _items(keys, TRAIN_LISTS) or list(keys.given("orchestrator.environment"))
    if not items:
        keys.report_missing(TRAIN_LISTS[0], "environment", "add the environments to train on")
        return
    packages = [keys.text(_package_key(keys, item)) for item in items]
    names = distinct_names(
        keys.text(f"{item}.name") or package or ""
        for item, package in zip(items, packages, strict=True)
    )
    places = keys.environments([{"kind": "verifiers"} for _ in items], names)
    for item, package, name, place in zip(items, packages, names, places, strict=True):
        keys.write(f"{place}.name", name, *keys.given(f"{item}.name"))
        keys.need(f"{place}.package", package, _package_key(keys, item), "name the taskset")
        _environment(keys, item, place)
    _evaluation(keys, dict(zip(items, places, strict=True)))


def _environment(keys: PeerKeyMap, item: str, place: str) -> None:
    key, arguments = _arguments(keys, item)
    keys.write(f"{place}.arguments", arguments or None, key)
    keys.write(f"{place}.weight", keys.number(f"{item}.ratio"), f"{item}.ratio")
    rest = {k: v for k, v in (keys.table(f"{item}.env") or {}).items() if k != "taskset"}
    keys.write(f"{place}.env", rest or None, f"{item}.env")
    agents = [name for name, each in rest.items() if isinstance(each, dict) and "harness" in each]
    if len([name for name in agents if "client" not in rest[name]]) > 1:
        keys.unsupported(f"{item}.env", "only one agent of an episode can be trained", "error")
    forwarded = [keys.texts(f"{item}.env.{name}.harness.forward_env") or [] for name in agents]
    keys.write(f"{place}.pass_env", [each for names in forwarded for each in names] or None)
    if keys.get(key := f"{item}.curriculum.sampler.type") == "difficulty_pool":
        keys.write("rollout.curriculum", True, key)
        instead = (
            "rollout.curriculum stands in for all pools, and goes by signal, not by thresholds"
        )
        keys.unsupported(f"{item}.curriculum.sampler", instead)
    else:
        keys.check_equals({key: NoEqual("tasks are shuffled", ["standard"])})
    group, algorithm = keys.native_value("rollout.group_size"), keys.text("orchestrator.algo.type")
    keys.check_equals(
        {
            f"{item}.algo.type": NoEqual("every environment has one loss", [algorithm], "error"),
            f"{item}.algo.length_penalty": NoEqual("see algorithm.overlong_penalty"),
            f"{item}.algo.teacher": NoEqual(f"all have the teacher of [{TEACHER}]"),
            f"{item}.group_size": NoEqual("every environment has the same group size", [group]),
            f"{item}.sampling": NoEqual("every environment is sampled as [rollout] says"),
            f"{item}.curriculum.gates": NoEqual("see algorithm.dynamic_sampling"),
        }
    )


def _evaluation(keys: PeerKeyMap, places: dict[str, str]) -> None:
    """An environment is evaluated on tasks of its own package, with one setting for all."""
    trained = {keys.text(_package_key(keys, item)): item for item in places}
    kept = []
    for item in _items(keys, EVAL_LISTS):
        if not (twin := trained.pop(keys.text(_package_key(keys, item)), None)):
            instead = "a run evaluates on tasks of its training environments; use `rlrun eval`"
            keys.unsupported(item, instead)
            continue
        kept.append(item)
        (key, own), (_, shared) = _arguments(keys, item), _arguments(keys, twin)
        changes = {name: value for name, value in own.items() if shared.get(name) != value}
        keys.write(f"{places[twin]}.eval_arguments", changes or None, key)
    if keys.get(EVAL) is None:
        return
    keys.every("evaluation.every", keys.positive(f"{EVAL}.interval"), f"{EVAL}.interval")

    def spelling(*names: str) -> str:
        return keys.spelling(*(f"{table}.{name}" for table in (*kept[:1], EVAL) for name in names))

    key = spelling("num_examples")
    keys.write("evaluation.instances", max(keys.whole(key) or 0, 0) or None, key)
    key = spelling("sampling.temperature")
    temperature = keys.number(key)
    keys.write("evaluation.temperature", 1.0 if temperature is None else temperature, key)
    key = spelling("sampling.max_completion_tokens", "sampling.max_tokens")
    room = keys.native_value("rollout.max_total_tokens") - 1
    keys.write("evaluation.max_new_tokens", min(keys.positive(key) or room, room), key)
    if temperature != 0:
        key = spelling("group_size", "rollouts_per_example")
        keys.write("evaluation.samples", keys.positive(key), key)
        keys.write("evaluation.top_p", keys.number(key := spelling("sampling.top_p")), key)
    names = ("top_k", "min_p", "reasoning_effort", "extra_body")
    keys.check_equals({f"{EVAL}.sampling.{n}": NoEqual("see [evaluation]", [-1, 0]) for n in names})
    keys.ignore(kept, "the environment evaluates on tasks that it holds out, as [evaluation] says")


def _placement(keys: PeerKeyMap) -> None:
    keys.use_vllm()
    key = "deployment.gpus_per_node"
    per_node = keys.positive(key)
    if keys.get("deployment.type") == "multi_node":
        used = [
            f"deployment.num_{name}" for name in ("train_nodes", "infer_nodes", "infer_replicas")
        ]
        training, replica, replicas = (keys.whole(each) or 1 for each in used)
        gpus = [training * per_node, replica * replicas * per_node]
    else:
        used = ["deployment.num_train_gpus", "deployment.num_infer_gpus"]
        older = ("trainer_gpu_ids", "inference_gpu_ids")
        gpus = [
            len(keys.numbers(o) or ()) or keys.positive(n) for o, n in zip(older, used, strict=True)
        ]
        used += older
    keys.link(
        "topology.gpus_for_training", *(each for each in keys.given(*used) if "train" in each)
    )
    keys.link("topology.gpus_for_inference", *keys.given(*used))
    keys.link("compute.gpu_count", *keys.given(key))
    keys.split_gpus(gpus[0], gpus[1], per_node, *used, key, "deployment.type")
    keys.tensor_parallel(
        keys.spelling("inference.vllm.tensor_parallel_size", "inference.parallel.tp")
    )
    # It samples one step ahead, and `max_off_policy_steps` only bounds the slowest episodes.
    key = keys.spelling(
        "orchestrator.max_off_policy_steps", "max_async_level", "orchestrator.max_async_level"
    )
    steps = keys.whole(key)
    keys.write("rollout.max_staleness", steps if "async" in key else min(steps, 1), key)
    if keys.get("slurm") is not None:
        keys.native["compute"].pop("ray", None)
        keys.write("compute.executor", "slurm")
        for name in ("partition", "account", "time"):
            keys.write(f"compute.slurm.{name}", keys.text(f"slurm.{name}"), f"slurm.{name}")
        for name in ("nodelist", "exclude", "pre_run_command", "template_path"):
            instead = "see compute.slurm.directives and compute.slurm.setup"
            keys.check_equals({f"slurm.{name}": NoEqual(instead)})


def _tracking(keys: PeerKeyMap) -> None:
    if not (table := next(iter(keys.given("monitors.wandb", "wandb")), None)):
        return
    key = keys.spelling("monitors.wandb.project", f"{table}.project")
    keys.write("tracking.wandb.project", keys.text(key), key)
    for name in ("entity", "group"):
        keys.write(f"tracking.wandb.{name}", keys.text(f"{table}.{name}"), f"{table}.{name}")
    if keys.flag(f"{table}.offline"):
        keys.write("tracking.wandb.mode", "offline", f"{table}.offline")
