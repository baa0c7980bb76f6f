"""Translates the YAML of TRL's trainers and of open-r1's recipes, by TRL 1.20's defaults."""

import math
import re
from pathlib import Path
from typing import Any

from orchestrator.config.training import whole_steps
from orchestrator.dialects import peer, trl_trainers
from orchestrator.dialects.peer import NoEqual, PeerKeyMap, file_label
from orchestrator.dialects.source import read_yaml
from orchestrator.dialects.trl_trainers import GRPO_KEYS, PAIR_TRAINERS, STAGE
from orchestrator.errors import did_you_mean

DEFAULTS: dict[str, Any] = {
    "seed": 42, "learning_rate": 1e-6, "lr_scheduler_type": "linear", "weight_decay": 0.0,
    "adam_beta1": 0.9, "adam_beta2": 0.999, "max_grad_norm": 1.0, "num_train_epochs": 3.0,
    "max_steps": -1, "warmup_steps": 0, "activation_checkpointing": True,
    "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "num_generations": 8,
    "max_completion_length": 512, "temperature": 1.0, "top_p": 1.0,
    "loss_type": "dapo", "scale_rewards": "group", "importance_sampling_level": "token",
    "epsilon": 0.2, "beta": 0.0, "use_bias_correction_kl": True,
    "use_vllm": False, "vllm_mode": "colocate", "vllm_importance_sampling_correction": True,
    "vllm_importance_sampling_mode": "sequence_mask", "vllm_importance_sampling_clip_max": 3.0,
    "use_peft": False, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05,
    "bnb_4bit_quant_type": "nf4", "dataset_train_split": "train", "dataset_test_split": "test",
    "eval_strategy": "no", "save_strategy": "steps", "logging_steps": 10,
}  # fmt: skip
LISTS = ("datasets", "dataset_mixture.datasets")
# The configs of accelerate that TRL ships. Each asks for 8 processes.
SHIPPED_LAUNCHERS = ("fsdp1", "fsdp2", "multi_gpu", "single_gpu", "zero1", "zero2", "zero3")
BATCH_KEYS = ("per_device_train_batch_size", "gradient_accumulation_steps")
MIXTURE_KEYS = ("path", "id", "name", "config", "split", "data_files")
FILE_LOADERS = ("json", "csv", "parquet", "arrow")

# The preset, and the aggregation.
LOSSES = {
    "grpo": ("grpo", "sequence_mean"),
    "dapo": ("dapo", "token_mean"),
    "bnpo": ("dapo", "token_mean"),
    "dr_grpo": ("dr_grpo", "fixed"),
    "cispo": ("cispo", "token_mean"),
}
ADVANTAGES = {"group": "standardized", True: "standardized", "none": "centered", False: "centered"}
SCHEDULES = {
    "linear": "linear",
    **dict.fromkeys(("constant", "constant_with_warmup"), "constant"),
    **dict.fromkeys(("cosine", "cosine_with_min_lr", "cosine_warmup_with_min_lr"), "cosine"),
}
OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw_8bit"),
    "adamw_torch_8bit": "adamw_8bit",
}
SAME_NUMBERS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "max_grad_norm")

# Each named reward's function, and its arguments. One that is a tuple is a key and its default.
TRL_REWARDS: dict[str, tuple[str, dict[str, Any]]] = {
    "accuracy_reward": ("accuracy_reward", {}),
    "reasoning_accuracy_reward": ("reasoning_accuracy_reward", {}),
    "think_format_reward": ("think_format_reward", {}),
    "get_soft_overlong_punishment": (
        "get_soft_overlong_punishment", {"max_completion_len": 1280, "soft_punish_cache": 256}
    ),
}  # fmt: skip
_CODE = {
    "num_parallel": ("parallel_code_exec_per_proc", 2),
    "provider_type": ("code_provider", "e2b"),
}
_BATCH = {"test_batch_size": ("code_eval_test_batch_size", 1)}
OPEN_R1_REWARDS: dict[str, tuple[str, dict[str, Any]]] = {
    "accuracy": ("accuracy_reward", {}),
    "format": ("format_reward", {}),
    "reasoning_steps": ("reasoning_steps_reward", {}),
    "tag_count": ("tag_count_reward", {}),
    "length": ("len_reward", {}),
    "cosine": ("get_cosine_scaled_reward", {
        "min_value_wrong": ("cosine_min_value_wrong", 0.0),
        "max_value_wrong": ("cosine_max_value_wrong", -0.5),
        "min_value_correct": ("cosine_min_value_correct", 0.5),
        "max_value_correct": ("cosine_max_value_correct", 1.0),
        "max_len": ("cosine_max_len", 1000),
    }),
    "repetition_penalty": ("get_repetition_penalty_reward", {
        "ngram_size": ("repetition_n_grams", 3), "max_penalty": ("repetition_max_penalty", -1.0),
    }),
    "code": ("code_reward", _CODE),
    "binary_code": ("binary_code_reward", _CODE),
    "ioi_code": ("ioi_code_reward", _BATCH | {"provider_type": ("ioi_provider", "piston")}),
    "cf_code": ("cf_code_reward", _BATCH | {
        "scoring_mode": ("code_eval_scoring_mode", "weighted_sum"),
    }),
    "code_format": ("get_code_format_reward", {"language": ("code_language", "python")}),
    "soft_overlong_punishment": ("get_soft_overlong_punishment", {
        "max_completion_len": ("max_completion_len", 16384),
        "soft_punish_cache": ("soft_punish_cache", 4096),
    }),
}  # fmt: skip

NO_EQUAL = {
    "use_dora lora_target_parameters": NoEqual("an adapter is plain LoRA", severity="error"),
    "vllm_structured_outputs_regex vllm_guided_decoding_regex": NoEqual(
        "replies are not constrained", (), "error"
    ),
    "num_iterations": NoEqual("each rollout is used in one update", [1]),
    "use_adaptive_entropy": NoEqual("algorithm.entropy_coef stays as it is"),
    "top_entropy_quantile": NoEqual("every token is in the loss", [1]),
    "off_policy_mask_threshold": NoEqual("no rollout is masked for its KL", ()),
    "sync_ref_model": NoEqual("the reference model stays as the stage began"),
    "router_aux_loss_coef": NoEqual("the loss has no term that balances experts"),
    "top_k": NoEqual(peer.NO_TOP_K, [0, -1]),
    "min_p": NoEqual(peer.NO_TOP_K),
    "repetition_penalty": NoEqual("the sampler has no penalties", [1]),
    "generation_kwargs": NoEqual("set what [rollout] has for these, such as `stop`"),
    "lr_scheduler_kwargs": NoEqual(f"a schedule has no options, and {peer.NO_LR_FLOOR}"),
    "adam_epsilon": NoEqual("AdamW's epsilon is 1e-8", [1e-8]),
    "optim_args optim_target_modules": NoEqual("the optimizer has no more options", [""]),
    "neftune_noise_alpha": NoEqual("no noise is added to the embeddings"),
    "shuffle_dataset": NoEqual("tasks are always shuffled", [True]),
    "load_in_8bit": NoEqual('weights are held whole, or with model.quantization = "nf4"'),
    "fp16": NoEqual("training is in bfloat16 or float32"),
    "cast_lm_head_to_fp32": NoEqual("the head has the model's dtype"),
    "trust_remote_code": NoEqual("only a model that transformers itself has can be loaded"),
    "lora_task_type": NoEqual("the stage decides an adapter's task", ["CAUSAL_LM", "SEQ_CLS"]),
    "model_init_kwargs": NoEqual("a model is loaded as [model] says"),
    "resume_from_checkpoint": NoEqual(
        "TRL's checkpoints cannot be resumed; name one in model.base"
    ),
    "load_best_model_at_end": NoEqual(
        "the last weights are the result; the best stay a checkpoint"
    ),
    "push_to_hub": NoEqual("nothing is pushed unless you add an `export` stage"),
    "callbacks benchmarks": NoEqual("open-r1's callbacks are not run"),
}
IGNORED = {
    "the trainer chooses how to use memory, kernels and devices": """
        attn_implementation ds3_gather_for_generation pad_to_multiple_of cache_implementation tf32
        use_transformers_paged use_transformers_continuous_batching use_liger_kernel use_liger_loss
        transformers_continuous_batching_config liger_kernel_config torch_compile* use_cache
        torch_empty_cache_steps auto_find_batch_size gradient_checkpointing_kwargs deepspeed fsdp*
        activation_checkpointing_kwargs accelerator_config parallelism_config ddp_* local_rank
        average_tokens_across_devices per_device_eval_batch_size *_full_eval eval_accumulation_steps
        eval_do_concat_batches eval_use_gather_object batch_eval_metrics ignore_bias_buffers
        bnb_4bit_quant_storage use_bnb_nested_quant full_determinism mixed_precision
        main_process_* machine_rank use_cpu no_cuda precompute_ref_* padding_free pad_token
        activation_offloading local_rollout_forward_batch_size
    """,
    "rlrun starts and configures vLLM itself; see [topology]": """
        vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_* vllm_group_port vllm_device
        vllm_gpu_memory_utilization vllm_dtype vllm_enable_prefix_caching
    """,
    "rows are read whole, with all of their columns, and ordered by `seed`": """
        dataloader_* remove_unused_columns dataset_streaming streaming dataset_num_proc data_seed
        train_sampling_strategy length_column_name group_by_length ignore_data_skip label_names
        datasets.*.columns dataset_mixture.datasets.*.columns dataset_mixture.seed
    """,
    "every step and rollout is logged to the run folder": """
        logging_* log_* num_completions_to_print wandb_log_unique_prompts disable_tqdm debug project
        include_num_input_tokens_seen include_tokens_per_second include_for_metrics trackio_*
        skip_memory_metrics prediction_loss_only num_sample_generations generate_during_eval
    """,
    "the run folder holds the checkpoints and the result": """
        output_dir overwrite_output_dir save_only_model save_on_each_node save_safetensors
        enable_jit_checkpoint restore_callback_states_from_checkpoint metric_for_best_model
        greater_is_better hub_* overwrite_hub_revision push_to_hub_revision
    """,
    "a run evaluates before it trains, and after": """
        do_train do_eval do_predict eval_on_start eval_delay
    """,
    "a run has the variables of the shell that starts it": "env",
    peer.NO_DROPOUT: "disable_dropout",
    "the trainer does not read it": "label_smoothing_factor",
    peer.UNUSED: """
        sapo_* vespo_* ref_model_* entropy_coef_* entropy_target max_tool_calling_iterations
        lora_r lora_alpha lora_dropout lora_target_modules lora_modules_to_save use_rslora
        bnb_4bit_quant_type vllm_importance_sampling_* vllm_tensor_parallel_size delta epsilon
        use_bias_correction_kl num_generations_eval eval_steps dataset_test_split warmup_ratio
        scale_rewards f_alpha_divergence_coef discopop_tau simpo_gamma
        num_train_epochs dataset_name dataset_config dataset_train_split wandb_* save_steps
        test_split_size cosine_* repetition_n_grams repetition_max_penalty code_* ioi_provider
        parallel_code_exec_per_proc *_router_url max_completion_len soft_punish_cache
    """,
}


def is_trl(document: dict[str, Any]) -> bool:
    return any(key in document for key in ("model_name_or_path", "dataset_name", *GRPO_KEYS))


def translate_trl(keys: PeerKeyMap) -> None:
    trainer = trl_trainers.trainer_of(keys)
    keys.add_defaults(trl_trainers.TRAINER_DEFAULTS[trainer])
    keys.write("name", keys.label("run_name"), "run_name")
    keys.write("seed", keys.whole("seed"), "seed")
    _model(keys)
    if keys.flag("use_peft"):
        _lora(keys)
    _optimizer(keys)
    if trainer in PAIR_TRAINERS:
        _pairs(keys, trainer)
    else:
        _rollouts(keys, trainer)
    _tracking(keys)
    keys.check_equals(NO_EQUAL)
    keys.ignore_rest(IGNORED)


def _rollouts(keys: PeerKeyMap, trainer: str) -> None:
    _sampling(keys)
    processes = _processes(keys, native := "rollout.prompts_per_step")
    if trainer == "grpo":
        _loss(keys)
        _importance_weights(keys)
        updates = _batch(keys, processes)
    else:
        keys.write(native, _rows_in_update(keys, processes), *BATCH_KEYS)
        keys.write("rollout.group_size", updates := 1)
    _length(keys, updates)
    if trainer == "ppo":
        _ppo(keys)
    elif trainer != "grpo":
        trl_trainers.distill_stage(keys, trainer)
    _engine(keys)
    _environments(keys, has_rewards=trainer in ("grpo", "ppo"))
    _evaluation(keys, updates)


def _ppo(keys: PeerKeyMap) -> None:
    """Its steps are sampled batches, as they are here."""
    trl_trainers.ppo_algorithm(keys)
    keys.write("training.updates_per_step", keys.positive("num_mini_batches"), "num_mini_batches")
    if episodes := keys.positive("total_episodes"):
        keys.native["training"].pop("epochs", None)
        steps = whole_steps(episodes / keys.native_value("rollout.prompts_per_step"))
        keys.write("training.steps", steps, "total_episodes")


def _pairs(keys: PeerKeyMap, trainer: str) -> None:
    trl_trainers.pair_stage(keys, trainer)
    processes = _processes(keys, native := f"{STAGE}.batch_size")
    keys.write(native, _rows_in_update(keys, processes), *BATCH_KEYS)
    _length(keys, updates=1)
    _dataset(keys, f"{STAGE}.data", f"{STAGE}.validation_data")
    keys.check_equals({" ".join(LISTS): NoEqual("a stage reads one data set; set its `data`")})
    _evaluation_interval(keys, updates=1)


def _rows_in_update(keys: PeerKeyMap, processes: int) -> int:
    return int(processes * math.prod(map(keys.positive, BATCH_KEYS)))


def _model(keys: PeerKeyMap) -> None:
    key = keys.spelling("sft_model_path", "model_name_or_path")
    keys.need("model.base", keys.model(keys.text(key)), key, "name the model to train")
    if (revision := keys.text("model_revision")) != "main":
        keys.write("model.revision", revision, "model_revision")
    keys.ignore("model_revision", "that is the default branch")
    key = keys.spelling("dtype", "torch_dtype")
    dtype, bf16 = keys.text(key), keys.flag("bf16")
    # Float32 weights under bf16 autocast are what bfloat16 with float32 master weights is here.
    if bf16 or dtype == "bfloat16":
        keys.write("model.dtype", "bfloat16", key, "bf16")
    elif dtype == "float32" or (bf16 is False and dtype is None and not keys.flag("fp16")):
        keys.write("model.dtype", "float32", key, "bf16")
    keys.check_equals({key: NO_EQUAL["fp16"]._replace(neutral=["auto", "float32", "bfloat16"])})
    keys.write("model.chat_template", keys.text("chat_template"), "chat_template")
    key = "chat_template_kwargs"
    keys.write("model.chat_template_kwargs", keys.table(key), key)
    if keys.flag("load_in_4bit"):
        keys.write("model.quantization", "nf4", "load_in_4bit", "bnb_4bit_quant_type")
        keys.check_equals({"bnb_4bit_quant_type": NoEqual("4-bit weights are nf4", ["nf4"])})
    if keys.names_vision_model and not keys.flag("use_peft"):  # TRL freezes nothing
        keys.write("model.train_vision", True, "use_peft")


def _lora(keys: PeerKeyMap) -> None:
    rank, alpha = keys.positive("lora_r"), keys.number("lora_alpha")
    keys.write("model.lora", {}, "use_peft")
    keys.write("model.lora.rank", rank, "lora_r")
    scale = math.sqrt(rank) if keys.flag("use_rslora") else 1
    keys.write("model.lora.alpha", alpha * scale, "lora_alpha", "use_rslora")
    native, key = "model.lora.target_modules", "lora_target_modules"
    if keys.get(key) is None:  # peft's choice for Llama, Qwen, Mistral, Gemma and most others
        keys.write(native, ["q_proj", "v_proj"], key)
    keys.lora_modules(native, key)
    keys.lora_modules("model.lora.modules_to_save", "lora_modules_to_save")
    if keys.number("lora_dropout") and not keys.flag("disable_dropout"):
        keys.unsupported("lora_dropout", peer.NO_DROPOUT)


def _loss(keys: PeerKeyMap) -> None:
    preset, aggregation = keys.choice("loss_type", LOSSES, "loss") or LOSSES["dapo"]
    keys.write("algorithm.name", preset, "loss_type")
    keys.write("algorithm.aggregation", aggregation)
    if keys.get("loss_type") == "bnpo":
        keys.unsupported("loss_type", "the mean is over a whole update's tokens, not each pass's")
    key = "multi_objective_aggregation"
    if keys.choice(key, {"sum_then_normalize": False, "normalize_then_sum": True}, "aggregation"):
        keys.write("algorithm.normalize_graders", True, key)
        keys.write("algorithm.advantage", "standardized")
    else:
        key = "scale_rewards"
        keys.write("algorithm.advantage", keys.choice(key, ADVANTAGES, "scaling"), key)
    keys.write("algorithm.entropy_coef", keys.number("entropy_coef"), "entropy_coef")
    key, ratios = "importance_sampling_level", {"token": "token", "sequence": "sequence_mean"}
    keys.write("algorithm.ratio", keys.choice(key, ratios, "ratio"), key)
    low, high = keys.number("epsilon"), keys.number("epsilon_high")
    if preset == "cispo":
        keys.write("algorithm.ratio_cap", low if high is None else high, "epsilon_high")
        if high is None:
            message = f"is not given, so TRL caps the ratio at `epsilon`, {low:g}; 5 is usual"
            keys.report("epsilon_high", message, "warning")
    else:
        keys.write("algorithm.clip_low", low, "epsilon")
        keys.write("algorithm.clip_high", low if high is None else high, "epsilon_high")
        keys.write("algorithm.dual_clip", delta := keys.number("delta"), "delta")
        if delta and delta < 1 + (low if high is None else high):
            keys.unsupported("delta", "it caps only the ratios of negative advantages")
    keys.write("algorithm.kl_coef", beta := keys.number("beta"), "beta")
    if beta:
        key = "use_bias_correction_kl"
        keys.write("algorithm.kl_bias_correction", keys.flag(key), key)
    key = "mask_truncated_completions"
    keys.write("algorithm.mask_truncated", keys.flag(key), key)


def _importance_weights(keys: PeerKeyMap) -> None:
    switch, mode_key, low_key = (
        f"vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_min")
    )
    if not (keys.flag("use_vllm") and keys.flag(switch)):
        keys.write("algorithm.importance_cap", False, switch)
        return
    high_key = keys.spelling("vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap")
    high = None if keys.is_null(high_key) else keys.number(high_key)
    modes = {f"{a}_{b}": (a, b) for a in ("token", "sequence") for b in ("truncate", "mask")}
    level, rule = keys.choice(mode_key, modes, "mode") or ("token", "truncate")
    if rule == "mask":
        keys.write("algorithm.importance_cap", False)
        keys.write("algorithm.importance_mask_above", high, high_key, mode_key, switch)
        keys.write("algorithm.importance_mask_below", keys.number(low_key) or None, low_key)
    else:
        keys.write("algorithm.importance_cap", high, high_key, mode_key, switch)
        keys.check_equals({low_key: NoEqual("weights are capped only from above")})
    if level == "sequence":
        keys.unsupported(mode_key, "the weights and their bounds are for each token")


def _sampling(keys: PeerKeyMap) -> None:
    key = keys.spelling("max_completion_length", "max_new_tokens", "response_length")
    keys.write("rollout.max_new_tokens", keys.positive(key), key)
    if keys.is_null(key):
        keys.reject(key, "is null, but a reply needs a limit; set rollout.max_new_tokens")
    for key in ("temperature", "top_p"):
        keys.write(f"rollout.{key}", keys.number(key), key)
    if limit := keys.positive("max_prompt_length"):
        keys.write("rollout.max_prompt_tokens", limit, "max_prompt_length")
        keys.unsupported("max_prompt_length", peer.LONG_PROMPTS)
    key = keys.spelling("vllm_max_model_length", "vllm_max_model_len")
    keys.write("rollout.max_total_tokens", keys.positive(key), key)


def _processes(keys: PeerKeyMap, batch_key: str) -> int:
    """The batch grows with the number of processes, which is often given outside the file."""
    key, launcher = keys.spelling("num_processes", "accelerate_config"), {}
    if key == "num_processes":
        processes = keys.positive(key)
    elif (name := keys.text(key) or "") in SHIPPED_LAUNCHERS:
        processes = 8
    else:
        launcher = read_yaml(path).document if name and (path := keys.origin.find(name)) else {}
        processes = launcher.get("num_processes")
    if keys.flag("use_cpu"):
        keys.write("compute.gpu_count", 0, "use_cpu")
    if type(processes) is not int or processes < 1:
        if not keys.given("generation_batch_size", "use_cpu"):
            message = (
                "is not given, so the batch is that of 1 process; if TRL ran on N GPUs, add "
                "--set num_processes=N"
            )
            keys.report("num_processes", message, "warning")
        return 1
    nodes = keys.positive("num_machines") or launcher.get("num_machines")
    nodes = nodes if type(nodes) is int and 0 < nodes <= processes else 1
    if processes > 1 and not keys.flag("use_cpu"):
        keys.share_gpus(nodes, processes // nodes, "num_machines", key)
    keys.link(batch_key, key)
    return processes


def _batch(keys: PeerKeyMap, processes: int) -> int:
    """Returns the updates in a step. TRL counts rollouts where rlrun counts prompts."""
    generation = ("generation_batch_size", "steps_per_generation")
    per_device, accumulation = map(keys.positive, BATCH_KEYS)
    stated, passes = map(keys.positive, generation)
    group, update = keys.positive("num_generations"), per_device * processes * accumulation
    sampled = stated or per_device * processes * (passes or accumulation)
    key = next(iter(keys.given(*generation)), BATCH_KEYS[0])
    if stated and passes:
        keys.reject(key, "cannot be set together with `steps_per_generation`; keep one")
    elif sampled % group:
        message = (
            f"gives {sampled} rollouts at a time on {processes} of TRL's processes, which is no "
            f"multiple of num_generations ({group}); set the real number with --set num_processes=N"
        )
        keys.reject(key, message)
    elif max(sampled, update) % min(sampled, update):
        instead = f"the {sampled} rollouts of a step must divide into updates of {update}"
        keys.unsupported(key, instead, "error")
    # Several generations for one update all come from the same weights, so they are one step.
    step = max(sampled, update)
    keys.write("rollout.prompts_per_step", max(step // group, 1), *BATCH_KEYS, *generation)
    keys.write("rollout.group_size", group, "num_generations")
    keys.write("training.updates_per_step", updates := int(step // update))
    return updates


def _optimizer(keys: PeerKeyMap) -> None:
    for key in SAME_NUMBERS:
        keys.write(f"training.{key}", keys.number(key), key)
    keys.write("training.optimizer", keys.choice("optim", OPTIMIZERS, "optimizer"), "optim")
    key = "lr_scheduler_type"
    keys.write("training.schedule", keys.choice(key, SCHEDULES, "schedule"), key)
    key = keys.spelling("activation_checkpointing", "gradient_checkpointing")
    keys.write("training.gradient_checkpointing", keys.flag(key), key)


def _length(keys: PeerKeyMap, updates: int) -> None:
    """TRL's steps are updates."""
    if (steps := keys.whole("max_steps")) > 0:
        keys.write("training.steps", whole_steps(steps / updates), "max_steps")
    else:
        keys.write("training.epochs", keys.number("num_train_epochs"), "num_train_epochs")
    warmup, ratio = keys.number("warmup_steps"), keys.number("warmup_ratio")
    if keys.get("lr_scheduler_type") == "constant":
        keys.ignore(["warmup_steps", "warmup_ratio"], "TRL's `constant` schedule has no warm-up")
    elif warmup >= 1:
        keys.write("training.warmup_steps", whole_steps(warmup / updates), "warmup_steps")
    elif warmup or ratio:
        key = "warmup_steps" if warmup else "warmup_ratio"
        keys.write("training.warmup_ratio", warmup or ratio, key)
    if keys.get("save_strategy") in (None, "steps"):
        _interval(keys, "training.checkpoint_every", "save_steps", updates)
    keys.ignore("save_strategy", "checkpoints are timed in steps, or else saved every 10 minutes")
    keys.write(
        "training.keep_checkpoints", keys.whole("save_total_limit") or None, "save_total_limit"
    )


def _interval(keys: PeerKeyMap, native: str, key: str, updates: int) -> None:
    """A value below 1 is a share of the run."""
    if (every := keys.number(key) or 0) >= 1:
        keys.every(native, whole_steps(every / updates), key)
    elif every > 0 and not keys.native_value("training.steps"):
        keys.unsupported(key, f"the steps are not counted yet; set {native} to a number of them")
    elif every > 0:
        keys.every(native, whole_steps(every * keys.native_value("training.steps")), key)


def _engine(keys: PeerKeyMap) -> None:
    if keys.flag("use_vllm"):
        keys.use_vllm("use_vllm")
        keys.tensor_parallel("vllm_tensor_parallel_size")
    keys.ignore("use_vllm", "the built-in engine is the default")


def _evaluates(keys: PeerKeyMap) -> bool:
    return keys.get(keys.spelling("eval_strategy", "evaluation_strategy")) not in (
        None,
        "no",
        False,
    )


def _environments(keys: PeerKeyMap, has_rewards: bool) -> None:
    mixture = next((key for key in LISTS if keys.entries(key)), None)
    items = [f"{mixture}.{number}" for number in keys.entries(mixture)] if mixture else []
    parts = [part for item in items for part in _mixture_part(keys, item)]
    names = [name for name, _, _ in parts] or [""]
    tables = [{"kind": "dataset"} | table for _, _, table in parts] or [{"kind": "dataset"}]
    places = keys.environments(tables, names)
    for place, (_, item, _) in zip(places, parts, strict=False):
        keys.link(f"{place}.train", *keys.given(*(f"{item}.{name}" for name in MIXTURE_KEYS)))
        keys.link(f"{place}.weight", *keys.given(f"{item}.fraction"))
    if not mixture:
        _dataset(keys, "environment.train", "environment.eval")
    elif not parts:
        keys.mark_reported("environment.train")
    for place in places:
        if mixture:
            _held_out(
                keys, place, mixture.removesuffix("datasets") + "test_split_size", len(places)
            )
        _prompt(keys, place)
        if not has_rewards:
            continue
        key, fix = "reward_funcs", "name the functions, or add [[environment.graders]]"
        if place == places[0]:
            keys.need(f"{place}.graders", graders := _graders(keys, place), key, fix)
        elif graders:
            keys.put(f"{place}.graders", graders)
        else:
            keys.mark_reported(f"{place}.graders")


def _hub_data(keys: PeerKeyMap, name: str, subset: str | None, split: str) -> Any:
    found = keys.origin.find(name)
    if found and found.is_file():
        return keys.path(name)
    hub = str(found.resolve()) if found else name  # `datasets` also loads a folder
    return {"hub": hub, **({"subset": subset} if subset else {}), "split": split}


def _dataset(keys: PeerKeyMap, native: str, native_held_out: str) -> None:
    key, train, test = "dataset_name", "dataset_train_split", "dataset_test_split"
    name, subset = keys.text(key), keys.text("dataset_config")
    data = _hub_data(keys, name, subset, keys.text(train)) if name else None
    keys.need(native, data, key, f"name the data set, or set {native}")
    if isinstance(data, dict):
        keys.link(native, *keys.given("dataset_config", train))
        if _evaluates(keys):
            keys.write(native_held_out, data | {"split": keys.text(test)}, test)


def _mixture_part(keys: PeerKeyMap, item: str) -> list[tuple[str, str, dict[str, Any]]]:
    """The name, the source's key and the keys of each environment that an item of a mixture
    gives. TRL joins the data sets, so by default each has a share in proportion to its size."""
    path_key, files_key = keys.spelling(f"{item}.path", f"{item}.id"), f"{item}.data_files"
    name, split = keys.text(path_key), keys.text(f"{item}.split") or "train"
    subset = keys.text(keys.spelling(f"{item}.name", f"{item}.config"))
    weight = {"weight": keys.number(f"{item}.fraction") or "size"}
    if not name:
        keys.reject(path_key, "is required; name the data set")
        return []
    if name in FILE_LOADERS and keys.get(files_key):
        by_split = isinstance(keys.get(files_key), dict)
        files = keys.texts(f"{files_key}.{split}" if by_split else files_key) or []
        return [(file_label(f), item, {"train": keys.path(f)} | weight) for f in files]
    only_splits = NoEqual("a data set on the hub is chosen by subset and split", (), "error")
    keys.check_equals({f"{files_key} {item}.data_dir": only_splits})
    if (share := keys.number(f"{item}.weight")) not in (None, 1):  # open-r1's, which subsamples
        split += f"[:{max(round(100 * share), 1)}%]"
        keys.unsupported(f"{item}.weight", "the share is taken from the start of the split")
    return [(Path(name).name, item, {"train": _hub_data(keys, name, subset, split)} | weight)]


def _held_out(keys: PeerKeyMap, place: str, key: str, environments: int) -> None:
    if size := keys.number(key):
        keys.write(f"{place}.held_out", size if size < 1 else math.ceil(size / environments), key)


def _prompt(keys: PeerKeyMap, place: str) -> None:
    """open-r1 makes a conversation of a column of text."""
    key = "dataset_prompt_column"
    if (column := keys.text(key)) and not column.isidentifier():
        keys.unsupported(key, "rename the column with `map`", "error")
    elif column:
        keys.write(f"{place}.prompt", f"{{{{ {column} }}}}", key)
    if system := keys.text("system_prompt"):
        # It becomes a Jinja template, in which it must stay text.
        system = re.sub(r"\{[{%#]", lambda found: f"{{{{ '{found[0]}' }}}}", system)
        keys.write(f"{place}.system", system, "system_prompt")


def _graders(keys: PeerKeyMap, place: str) -> list[dict[str, Any]] | None:
    """TRL's script puts the reward model before the functions."""
    key, native = (
        keys.spelling("reward_model_name_or_path", "reward_model_path"),
        f"{place}.graders",
    )
    found = [_grader(keys, name, native) for name in keys.texts("reward_funcs") or []]
    if model := keys.model(keys.text(key)):
        found.insert(0, {"kind": "reward_model", "model": model})
    weights = keys.numbers("reward_weights")
    if weights and found and len(weights) != len(found):
        keys.reject("reward_weights", f"has {len(weights)} weights for {len(found)} functions")
    graders = [
        grader | ({} if weight is None else {"weight": weight})
        for grader, weight in zip(found, [*(weights or ()), *[None] * len(found)], strict=False)
        if grader
    ]
    if graders:
        keys.link(native, *keys.given("reward_funcs", key, "reward_weights"))
    return graders or None


def _grader(keys: PeerKeyMap, name: str, native: str) -> dict[str, Any] | None:
    grader: dict[str, Any] = {"kind": "python"}
    if "." in name:
        module, _, function = name.rpartition(".")
        file = f"{module.replace('.', '/')}.py"
        module = keys.path(file) if keys.origin.find(file) else module
        return grader | {"function": f"{module}:{function}", "convention": "trl"}
    if name not in (known := TRL_REWARDS | OPEN_R1_REWARDS):
        hint = did_you_mean(name, known)
        keys.reject("reward_funcs", f"`{name}` is neither `module.function` nor a known name{hint}")
        return None
    (function, arguments), kwargs = known[name], {}
    for argument, value in arguments.items():
        if isinstance(value, tuple):
            key, default = value
            stated = keys.text(key) if isinstance(default, str) else keys.number(key)
            keys.link(native, *keys.given(key))
            value = default if stated is None else stated
        kwargs[argument] = value
    grader["function"] = f"{'trl' if name in TRL_REWARDS else 'open_r1'}.rewards:{function}"
    if name in OPEN_R1_REWARDS:  # its script always makes the prompt a conversation
        grader["conversational"] = True
    return grader | ({"kwargs": kwargs} if kwargs else {})


def _evaluation(keys: PeerKeyMap, updates: int) -> None:
    if _evaluates(keys):
        samples = keys.positive("num_generations_eval") or keys.native_value("rollout.group_size")
        keys.write("evaluation.samples", samples, "num_generations_eval")
        for name in ("temperature", "top_p"):
            keys.write(f"evaluation.{name}", keys.native_value(f"rollout.{name}"))
    _evaluation_interval(keys, updates)


def _evaluation_interval(keys: PeerKeyMap, updates: int) -> None:
    key = keys.spelling("eval_strategy", "evaluation_strategy")
    if not _evaluates(keys):
        keys.ignore(
            key, "a run always evaluates, on prompts that it holds out of the training split"
        )
    elif keys.get(key) == "steps":
        every = "eval_steps" if keys.get("eval_steps") else "logging_steps"
        _interval(keys, "evaluation.every", every, updates)
        keys.link("evaluation", key)
    else:
        keys.unsupported(key, "evaluations are timed in steps; set evaluation.every")


def _tracking(keys: PeerKeyMap) -> None:
    trackers = set(keys.texts("report_to") or ()) - {"none"}
    if trackers & {"tensorboard", "all"}:
        keys.write("tracking.tensorboard", True, "report_to")
    if trackers & {"wandb", "all"}:
        keys.write("tracking.wandb", {}, "report_to")
        for native, name in {
            "project": "project",
            "entity": "entity",
            "group": "run_group",
        }.items():
            key = keys.spelling(f"wandb_{name}", f"env.WANDB_{name.upper()}")
            keys.write(f"tracking.wandb.{native}", keys.label(key), key)
    if trackers - {"tensorboard", "wandb", "all"}:
        keys.unsupported("report_to", "the only trackers are W&B and TensorBoard")
    keys.ignore("report_to", "no tracker is the default")
