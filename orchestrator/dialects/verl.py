"""Translates verl's settings, by the defaults of its `ppo_trainer.yaml`."""

import math
import re
from typing import Any

from orchestrator.dialects import peer
from orchestrator.dialects.peer import NoEqual, PeerKeyMap, distinct_names, file_label
from orchestrator.dialects.source import as_number

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout"))
OPTIM, VALIDATION = f"{ACTOR}.optim", f"{ROLLOUT}.val_kwargs"
CORRECTION, FILTER = "algorithm.rollout_correction", "algorithm.filter_groups"
SYNC_EVERY = "async_training.trigger_parameter_sync_step"
REWARD, MANAGER = "reward.custom_reward_function", "reward.reward_manager.name"

DEFAULTS: dict[str, Any] = {
    "data.train_batch_size": 1024, "data.max_prompt_length": 512, "data.max_response_length": 512,
    "data.truncation": "error",
    f"{MODEL}.enable_gradient_checkpointing": True, f"{MODEL}.lora_alpha": 16,
    f"{MODEL}.lora.alpha": 32,
    f"{ACTOR}.ppo_mini_batch_size": 256, f"{ACTOR}.loss_agg_mode": "token-mean",
    f"{ACTOR}.policy_loss.loss_mode": "vanilla", f"{ACTOR}.clip_ratio": 0.2,
    f"{ACTOR}.clip_ratio_low": 0.2, f"{ACTOR}.clip_ratio_high": 0.2, f"{ACTOR}.clip_ratio_c": 3.0,
    f"{ACTOR}.kl_loss_coef": 0.001, f"{ACTOR}.kl_loss_type": "low_var_kl",
    f"{OPTIM}.lr": 1e-6, f"{OPTIM}.weight_decay": 0.01, f"{OPTIM}.betas": [0.9, 0.999],
    f"{OPTIM}.clip_grad": 1.0, f"{OPTIM}.lr_scheduler_type": "constant",
    f"{OPTIM}.lr_warmup_steps": -1,
    f"{ROLLOUT}.n": 1, f"{ROLLOUT}.temperature": 1.0, f"{ROLLOUT}.top_p": 1.0,
    f"{VALIDATION}.temperature": 0.0,
    "algorithm.adv_estimator": "gae", "algorithm.norm_adv_by_std_in_grpo": True,
    "algorithm.gamma": 1.0, "algorithm.lam": 1.0, "critic.optim.lr": 1e-5,
    "critic.cliprange_value": 0.5,
    "algorithm.kl_penalty": "kl", "algorithm.kl_ctrl.kl_coef": 0.001,
    f"{CORRECTION}.rollout_is_threshold": 2.0, f"{FILTER}.max_num_gen_batches": 0,
    f"{REWARD}.name": "compute_score", MANAGER: "naive",
    "trainer.total_epochs": 30, "trainer.nnodes": 1, "trainer.n_gpus_per_node": 8,
}  # fmt: skip

AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum-norm": "fixed",
}
ESTIMATORS = {"grpo": "grpo", "grpo_vectorized": "grpo", "rloo": "rloo", "rloo_vectorized": "rloo"}
# Whether each estimator has the gradient of the KL itself, which k3 alone has not.
KL_TERMS = {"low_var_kl": False, "k3": False} | dict.fromkeys(
    ("mse", "k2", "k1+", "kl+", "k3+", "low_var_kl+"), True
)
CONVENTIONS = {"naive": "verl", "prime": "verl", "dapo": "verl", "batch": "verl_batch"}
UNLIMITED_SAMPLING_ROUNDS = 100
ONLY_THE_TOWER = ".*visual.*"
"""How verl's examples keep adapters off the vision tower, as they are by default here."""


def _under(table: str, names: str) -> str:
    return " ".join(f"{table}.{name}" for name in names.split())


NO_EQUAL = {
    "distillation.enabled": NoEqual("write a `distill` stage instead", severity="error"),
    "algorithm.use_pf_ppo": NoEqual("rollouts are not resampled by reward", severity="error"),
    _under(f"{ROLLOUT}.multi_turn", "enable tool_config_path function_tool_path")
    + f" {ROLLOUT}.multi_turn.interaction_config_path {ROLLOUT}.agent.agent_loop_config_path": (
        NoEqual("verl's tools and agents do not run here; see environment.tools", severity="error")
    ),
    _under(f"{ROLLOUT}.agent", "default_agent_loop agent_loop_manager_class"): NoEqual(
        "verl's agents do not run here; see environment.tools", ["single_turn_agent"], "error"
    ),
    "data.custom_cls.path data.sampler.class_path data.datagen.path": NoEqual(
        "verl's classes for data do not run here; reshape the rows with `map`", (), "error"
    ),
    "data.prompt_key": NoEqual("rename the column with `map`", ["prompt", "messages"], "error"),
    "data.reward_fn_key": NoEqual("rename the column with `map`", ["data_source"], "error"),
    f"{OPTIM}.optimizer": NoEqual("the optimizer is AdamW", ["AdamW", "adam", "adamw"], "error"),
    _under(MODEL, "lora.type"): NoEqual("an adapter is plain LoRA", ["lora"], "error"),
    _under(MODEL, "lora_adapter_path lora.adapter_path"): NoEqual(
        "to continue an adapter, name its folder in model.base", (), "error"
    ),
    "trainer.val_only": NoEqual("to evaluate without training, use `rlrun eval`"),
    f"{ACTOR}.ppo_epochs": NoEqual("each rollout is used in one update", [1]),
    f"{ACTOR}.shuffle": NoEqual("a step's updates take its groups in order"),
    f"{ACTOR}.router_replay.mode": NoEqual("the trainer routes tokens itself", ["disabled"]),
    f"{ROLLOUT}.enable_rollout_routing_replay": NoEqual("the trainer routes tokens itself"),
    _under(ACTOR, "qat.enable fsdp_config.qat.enable megatron.qat.enable")
    + f" {ROLLOUT}.quantization": NoEqual("sampler and trainer use the same unquantized weights"),
    _under(MODEL, "mtp.enable_train"): NoEqual("the loss has no term for multi-token prediction"),
    _under(OPTIM, "min_lr_ratio min_lr"): NoEqual(peer.NO_LR_FLOOR),
    f"{OPTIM}.num_cycles": NoEqual("a cosine schedule falls once", [0.5]),
    f"{OPTIM}.lr_warmup_init": NoEqual("the warm-up starts from 0"),
    f"{OPTIM}.weight_decay_incr_style": NoEqual("the weight decay is constant", ["constant"]),
    f"{OPTIM}.eps {OPTIM}.override_optimizer_config.eps": NoEqual("AdamW's is 1e-8", [1e-8]),
    f"{ROLLOUT}.top_k {VALIDATION}.top_k": NoEqual(peer.NO_TOP_K, [-1, 0]),
    f"{ROLLOUT}.repetition_penalty": NoEqual("the sampler has no penalties", [1]),
    f"{ROLLOUT}.do_sample": NoEqual("training always samples", [True]),
    f"{ROLLOUT}.ignore_eos": NoEqual("a reply ends at its end-of-sequence token"),
    f"{ROLLOUT}.over_sample_rate": NoEqual("every rollout that is begun is finished"),
    f"{CORRECTION}.rollout_rs {CORRECTION}.rollout_token_veto_threshold": NoEqual(
        "no rollout is rejected; see algorithm.importance_mask_above", ()
    ),
    f"{CORRECTION}.rollout_is_batch_normalize": NoEqual("the weights are not normalized"),
    f"{CORRECTION}.bypass_mode": NoEqual(
        "the ratio is to the trainer's own old logprobs, and importance weights do the rest"
    ),
    "async_training.partial_rollout": NoEqual("a reply is not interrupted for new weights"),
    "trainer.v1.trainer_mode": NoEqual("to sample ahead, set rollout.max_staleness", ["sync"]),
    "data.shuffle": NoEqual("tasks are always shuffled", [True]),
    "data.train_max_samples": NoEqual("all rows are used; drop some with `map`", [-1]),
    f"{MODEL}.trust_remote_code {MODEL}.external_lib": NoEqual(
        "only a model that transformers itself has can be loaded"
    ),
    f"{MODEL}.tokenizer_path {MODEL}.hf_config_path data.tokenizer": NoEqual(
        "the tokenizer and the config are those of model.base", ()
    ),
    _under(MODEL, "exclude_modules lora.exclude_modules"): NoEqual(
        "list the layers to adapt in model.lora.target_modules", [False, 0, ONLY_THE_TOWER]
    ),
    f"{MODEL}.lora.dropout": NoEqual(peer.NO_DROPOUT),
    "actor_rollout_ref.ref.model.path": NoEqual("the reference is the starting model", ()),
    "trainer.resume_from_path": NoEqual("verl's checkpoints cannot be resumed", [""]),
    "trainer.device": NoEqual("a run uses CUDA, Apple's GPU or the CPU", ["cuda", "cpu"]),
}
IGNORED = {
    "the trainer chooses how to use memory, kernels and devices": f"""
        model_engine actor_rollout_ref.ref actor_rollout_ref.hybrid_engine *.nccl_timeout
        trainer.balance_batch trainer.use_legacy_worker_impl trainer.use_v1 trainer.v1
        {_under(ACTOR, "strategy fsdp_config megatron veomni torchtitan mindspeed engine")}
        {_under(ACTOR, "ppo_micro_batch_size ppo_micro_batch_size_per_gpu use_dynamic_bsz")}
        {_under(ACTOR, "ppo_max_token_len_per_gpu ulysses_sequence_parallel_size pad_to_length")}
        {_under(ACTOR, "use_torch_compile use_fused_kernels use_remove_padding use_prefix_grouper")}
        {_under(ACTOR, "entropy_from_logits_* entropy_checkpointing model_engine load_weight")}
        {_under(MODEL, "use_remove_padding use_shm use_liger use_fused_kernels fused_kernel_*")}
        {_under(MODEL, "enable_activation_offload tiled_mlp override_config.attn_implementation")}
        {_under(OPTIM, "optimizer_impl use_checkpoint_opt_param_scheduler")}
        {_under(f"{OPTIM}.override_optimizer_config", "*offload* overlap_* use_precision_* fp8_*")}
    """,
    "rlrun starts and configures the sampler itself; see [topology]": _under(
        ROLLOUT,
        """
        mode gpu_memory_utilization enforce_eager free_cache_engine cudagraph_capture_sizes dtype
        max_num_batched_tokens max_num_seqs enable_chunked_prefill enable_prefix_caching load_format
        layered_summon log_prob_* calculate_log_probs logprobs_mode scheduling_policy engine_kwargs
        *_parallel_size multi_stage_wake_up enable_sleep_mode checkpoint_engine disaggregation
        update_weights_bucket_megabytes skip_tokenizer_init agent.num_workers nnodes n_gpus_per_node
        agent.custom_async_server full_determinism seed mtp qat quantization_config_file
        standalone_gpu_memory_utilization layer_name_map server sglang_*
        """,
    ),
    "only the context limits the number of images in a prompt": f"{ROLLOUT}.limit_images",
    "rlrun starts its own processes": """
        ray_kwargs ray_init hydra transfer_queue *._target_ trainer.ray_wait_register_center_timeout
        trainer.esi_redundant_time trainer.worker_env reward.num_workers reward_model.num_workers
    """,
    "every step and rollout is logged to the run folder": f"""
        global_profiler *.profiler trainer.npu_profile trainer.profile_* trainer.*_nsight_options
        {_under(ROLLOUT, "disable_log_stats trace prometheus moe_load_balance_metrics_interval")}
        {_under("trainer", "log_val_generations rollout_data_dir validation_data_dir")}
        trainer.tensorboard_dir *.overlong_buffer*.log
        {ACTOR}.calculate_* skip {ROLLOUT}.skip_rollout {ROLLOUT}.skip_dump_dir
    """,
    "the run folder holds the checkpoints, and `rlrun resume` continues from them": f"""
        {_under("trainer", "default_local_dir default_hdfs_dir resume_mode")} {ACTOR}.checkpoint
        trainer.del_local_ckpt_after_load
    """,
    "rows are read whole, as they are": _under(
        "data",
        """
        return_* val_batch_size dataloader_num_workers filter_overlong_prompts_workers use_shm
        validation_shuffle trust_remote_code video_key audio_key
        """,
    ),
    "the model's own processor prepares the images": "data.image_* data.mm_processor_kwargs",
    "a run evaluates before it trains, and after": "trainer.val_before_train",
    "a critic exists only with `gae`, and is then placed and saved like the policy": """
        critic trainer.max_critic_ckpt_to_keep
    """,
    peer.UNUSED: f"""
        reward_model reward.reward_model reward.reward_manager reward.reward_kwargs distillation
        *sandbox_fusion algorithm.kl_ctrl algorithm.kl_penalty {CORRECTION} {FILTER} async_training
        data.gen_batch_size data.custom_cls data.sampler data.datagen data.*tool*_path
        {_under(ACTOR, "policy_loss tau_pos tau_neg kl_loss_* clip_ratio* loss_scale_factor qat")}
        {_under(ACTOR, "loss_agg_mode rollout_n data_loader_seed")}
        {ACTOR}.router_replay
        {_under(MODEL, "lora lora_alpha target_modules mtp")} {ROLLOUT}.multi_turn {VALIDATION}
        {_under(OPTIM, "total_training_steps zero_indexed_step lr_decay_steps lr_wsd_*")}
        trainer.total_epochs trainer.project_name algorithm.norm_adv_by_std_in_grpo
        {REWARD} custom_reward_function reward_manager rollout.n rollout.total_epochs
        {ACTOR}.use_rollout_log_probs algorithm.gamma algorithm.lam algorithm.pf_ppo
        trainer.critic_warmup
    """,
}


def translate_verl(keys: PeerKeyMap) -> None:
    keys.write("name", keys.label("trainer.experiment_name"), "trainer.experiment_name")
    keys.write("seed", keys.whole("data.seed"), "data.seed")
    _model(keys)
    _advantages(keys)
    _sampling(keys)
    _loss(keys)
    _kl(keys)
    _importance_weights(keys)
    _batch(keys)
    _length(keys)
    _optimizer(keys)
    if keys.native_value("algorithm.critic"):
        _check_critic(keys)
    _overlong_penalty(keys)
    _environments(keys)
    _images(keys)
    _evaluation(keys)
    _placement(keys)
    _tracking(keys)
    keys.check_equals(NO_EQUAL)
    keys.ignore_rest(IGNORED)


def _model(keys: PeerKeyMap) -> None:
    key = f"{MODEL}.path"
    keys.need("model.base", keys.model(keys.text(key)), key, "name the model to train")
    key = f"{MODEL}.custom_chat_template"
    keys.write("model.chat_template", keys.text(key), key)
    key = "data.apply_chat_template_kwargs"
    keys.write("model.chat_template_kwargs", keys.table(key), key)
    changes = keys.entries(f"{MODEL}.override_config")
    for name in (each for each in changes if each != "attn_implementation"):
        instead = (
            peer.NO_DROPOUT if "drop" in name else "edit the config.json of a copy of the model"
        )
        keys.check_equals({f"{MODEL}.override_config.{name}": NoEqual(instead, [0])})
    keys.ignore(
        [f"{MODEL}.override_config"] * (not keys.entries(f"{MODEL}.override_config")), "it is empty"
    )
    for rank, alpha in (("lora_rank", "lora_alpha"), ("lora.rank", "lora.alpha")):
        if size := keys.whole(f"{MODEL}.{rank}"):
            keys.write("model.lora.rank", size, f"{MODEL}.{rank}")
            keys.write("model.lora.alpha", keys.number(f"{MODEL}.{alpha}"), f"{MODEL}.{alpha}")
            keys.lora_modules("model.lora.target_modules", f"{MODEL}.target_modules")
            every_layer = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
            instead = "these are Megatron's names; list the model's in model.lora.target_modules"
            keys.check_equals({f"{MODEL}.lora.target_modules": NoEqual(instead, [every_layer])})
            return


def _advantages(keys: PeerKeyMap) -> None:
    key, scales = "algorithm.adv_estimator", "algorithm.norm_adv_by_std_in_grpo"
    has_critic = keys.text(key) == "gae"
    keys.check_equals({"critic.enable": NoEqual("only `gae` has a critic", [has_critic], "error")})
    if has_critic:
        keys.link("algorithm.name", *keys.given(key))
        _critic(keys)
    elif (estimator := keys.choice(key, ESTIMATORS, "estimator")) is None:
        keys.mark_reported("rollout.group_size")
    elif estimator == "rloo":
        keys.write("algorithm.advantage", "leave_one_out", key)
    else:
        advantage = "standardized" if keys.flag(scales) else "centered"
        keys.write("algorithm.advantage", advantage, key, scales)


def _critic(keys: PeerKeyMap) -> None:
    for native, key in (
        ("critic.gamma", "algorithm.gamma"),
        ("critic.gae_lambda", "algorithm.lam"),
        ("critic.learning_rate", "critic.optim.lr"),
        ("critic.value_clip", "critic.cliprange_value"),
    ):
        keys.write(f"algorithm.{native}", keys.number(key), key)
    if (model := keys.text(key := "critic.model.path")) != keys.text(f"{MODEL}.path"):
        keys.write("algorithm.critic.model", keys.model(model), key)
    keys.ignore(key, "by default, the critic starts from the policy's weights")
    # verl first updates the policy in the step that has this number.
    if (first := keys.whole(key := "trainer.critic_warmup") or 0) > 1:
        keys.write("algorithm.critic.warmup_steps", first - 1, key)


def _check_critic(keys: PeerKeyMap) -> None:
    """Apart from its learning rate, a critic here is trained as the policy is."""
    names = """
        ppo_mini_batch_size ppo_epochs grad_clip optim.clip_grad optim.weight_decay optim.betas
        optim.lr_warmup_steps optim.lr_warmup_steps_ratio optim.lr_scheduler_type optim.warmup_style
    """
    twins = {f"critic.{name}": f"{ACTOR}.{name}" for name in names.split()}
    for own, twin in (twins | {"critic.model.lora_rank": f"{MODEL}.lora_rank"}).items():
        same = as_number(keys.get(twin))
        neutral = [DEFAULTS.get(twin), 0, 1] if same is None else [same]
        keys.check_equals({own: NoEqual(f"the critic has the value of `{twin}`", neutral)})
    mean = NoEqual("the value loss is a mean over tokens", ["token-mean"])
    keys.check_equals({"critic.loss_agg_mode": mean})


def _sampling(keys: PeerKeyMap) -> None:
    for native, data, own in (
        ("max_prompt_tokens", "max_prompt_length", "prompt_length"),
        ("max_new_tokens", "max_response_length", "response_length"),
    ):
        length = keys.positive(f"{ROLLOUT}.{own}") or keys.positive(f"data.{data}")
        keys.write(f"rollout.{native}", length, f"data.{data}", f"{ROLLOUT}.{own}")
    room = sum(keys.native["rollout"].values())
    if (total := keys.positive(f"{ROLLOUT}.max_model_len")) and total < room:
        keys.unsupported(f"{ROLLOUT}.max_model_len", f"there is room for prompt and reply, {room}")
    if keys.flag("data.filter_overlong_prompts"):
        keys.unsupported("data.filter_overlong_prompts", peer.LONG_PROMPTS)
    elif keys.text("data.truncation") != "error":
        keys.unsupported("data.truncation", peer.LONG_PROMPTS)
    keys.ignore("data.truncation", "preflight refuses a prompt that is too long")
    for name in ("temperature", "top_p"):
        keys.write(f"rollout.{name}", keys.number(f"{ROLLOUT}.{name}"), f"{ROLLOUT}.{name}")


def _loss(keys: PeerKeyMap) -> None:
    key, mean = f"{ACTOR}.policy_loss.loss_mode", f"{ACTOR}.loss_agg_mode"
    plain = "ppo" if keys.native_value("algorithm.critic") else "grpo"
    preset = keys.choice(key, {"vanilla": plain, "gspo": "gspo", "cispo": "cispo"}, "loss")
    keys.write("algorithm.name", preset, key)
    if preset != "gspo":  # which always takes each sequence's mean
        keys.write("algorithm.aggregation", keys.choice(mean, AGGREGATIONS, "aggregation"), mean)
    if entropy := keys.number(key := f"{ACTOR}.entropy_coeff"):
        keys.write("algorithm.entropy_coef", entropy, key)
        if keys.text(mean) != "token-mean":
            keys.unsupported(key, "the entropy is a mean over all tokens, whatever the loss's is")
    if keys.native_value("algorithm.aggregation") == "fixed":
        limit = keys.native_value("rollout.max_new_tokens")
        divisor = NoEqual(f"the divisor is rollout.max_new_tokens, {limit}", [limit])
        keys.check_equals({f"{ACTOR}.loss_scale_factor": divisor})
    # `clip_ratio` is read only for a bound that is null.
    low, high = (
        f"{ACTOR}.clip_ratio" if keys.is_null(bound) else bound
        for bound in (f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio_high")
    )
    if preset == "cispo":
        keys.write("algorithm.ratio_cap", 1 + keys.number(high), high)
        if keys.number(low) < 1:
            keys.unsupported(low, "cispo caps the ratio only from above")
        return
    keys.write("algorithm.clip_low", keys.number(low), low)
    keys.write("algorithm.clip_high", keys.number(high), high)
    if preset != "gspo":
        key = f"{ACTOR}.clip_ratio_c"
        keys.write("algorithm.dual_clip", keys.number(key), key)


def _kl(keys: PeerKeyMap) -> None:
    uses_loss, uses_reward = f"{ACTOR}.use_kl_loss", "algorithm.use_kl_in_reward"
    loss_key, reward_key = f"{ACTOR}.kl_loss_coef", "algorithm.kl_ctrl.kl_coef"
    in_loss = keys.flag(uses_loss) and keys.number(loss_key)
    in_reward = keys.flag(uses_reward) and keys.number(reward_key)
    if in_loss:
        key = f"{ACTOR}.kl_loss_type"
        keys.write("algorithm.kl_coef", in_loss, loss_key, uses_loss)
        keys.write("algorithm.kl_in", "loss")
        keys.write("algorithm.kl_bias_correction", keys.choice(key, KL_TERMS, "KL term"), key)
        if in_reward:
            keys.unsupported(uses_reward, "the KL is in the loss or the reward, not in both")
    elif in_reward:
        keys.write("algorithm.kl_coef", in_reward, reward_key)
        keys.write("algorithm.kl_in", "reward", uses_reward)
        keys.check_equals(
            {
                "algorithm.kl_penalty": NoEqual("the penalty is the log-ratio", ["kl", "k1"]),
                "algorithm.kl_ctrl.type": NoEqual("the coefficient is fixed", ["fixed"]),
            }
        )
    keys.ignore([uses_loss, uses_reward], "there is no such KL penalty by default")


def _importance_weights(keys: PeerKeyMap) -> None:
    switch, key = f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_is_threshold"
    if older := keys.number(f"{ACTOR}.tis_imp_ratio_cap"):
        keys.write("algorithm.importance_cap", older > 0 and older, f"{ACTOR}.tis_imp_ratio_cap")
        return
    if keys.get(switch) in (None, False):
        # verl's ratio is then to the sampler's logprobs, and the default weights stand in for that.
        if not keys.flag(f"{CORRECTION}.bypass_mode") and not keys.given("async_training"):
            keys.write("algorithm.importance_cap", False, switch)
        return
    if bounds := re.fullmatch(r"([\d.]+)_([\d.]+)", str(keys.get(key))):
        keys.write("algorithm.importance_mask_below", as_number(bounds[1]), key, switch)
        keys.write("algorithm.importance_mask_above", as_number(bounds[2]))
    else:
        keys.write("algorithm.importance_cap", keys.number(key), key, switch)
    keys.check_equals({switch: NoEqual("the weights and their cap are for each token", ["token"])})


def _batch(keys: PeerKeyMap) -> None:
    """Both sizes count prompts."""
    key, mini_key = "data.train_batch_size", f"{ACTOR}.ppo_mini_batch_size"
    per_update = keys.positive(mini_key)
    if keys.given(SYNC_EVERY):  # the fully asynchronous trainer, which has no batch of its own
        sizes = [SYNC_EVERY, "async_training.require_batches"]
        prompts = per_update * math.prod(keys.positive(each) or 1 for each in sizes)
        keys.ignore(key, peer.UNUSED)
    else:
        prompts, sizes = keys.positive(key), [key]
    keys.write("rollout.prompts_per_step", prompts, *sizes)
    keys.write("rollout.group_size", keys.positive(f"{ROLLOUT}.n"), f"{ROLLOUT}.n")
    keys.write(
        "training.updates_per_step", 1 if prompts % per_update else prompts // per_update, mini_key
    )
    if prompts % per_update:
        keys.unsupported(mini_key, f"it must divide {key}, which is {prompts}", "error")
    if not keys.flag(f"{FILTER}.enable"):
        return
    keys.write("algorithm.dynamic_sampling", True, f"{FILTER}.enable")
    keys.ignore(f"{FILTER}.metric", "groups are compared by reward, without the overlong penalty")
    key, size_key = f"{FILTER}.max_num_gen_batches", "data.gen_batch_size"
    rounds = math.ceil(keys.whole(key) * (keys.positive(size_key) or prompts) / prompts)
    rounds = rounds if rounds > 0 else UNLIMITED_SAMPLING_ROUNDS
    keys.write("algorithm.max_sampling_rounds", rounds, key, size_key)


def _length(keys: PeerKeyMap) -> None:
    key, epochs = "trainer.total_training_steps", "trainer.total_epochs"
    steps = keys.positive(key)
    if keys.given(SYNC_EVERY) and (prompts := keys.positive("rollout.total_rollout_steps")):
        key = "rollout.total_rollout_steps"
        steps = math.ceil(prompts / keys.native_value("rollout.prompts_per_step"))
    if steps:
        keys.write("training.steps", steps, key)
        keys.ignore(epochs, f"the run takes {key}, even if that is more epochs")
    else:
        keys.write("training.epochs", keys.positive(epochs), epochs)
        if keys.native_value("algorithm.dynamic_sampling"):
            instead = "prompts that dynamic sampling drops do not count, so the run has more steps"
            keys.unsupported(epochs, instead)
    key, ratio = f"{OPTIM}.lr_warmup_steps", f"{OPTIM}.lr_warmup_steps_ratio"
    if (warmup := keys.whole(key)) > (steps or math.inf):
        keys.write("training.warmup_steps", steps, key)
        keys.unsupported(key, f"the warm-up ends with the run, after {steps} steps")
    elif warmup > 0:
        keys.write("training.warmup_steps", warmup, key)
    elif steps and keys.number(ratio):
        keys.write("training.warmup_steps", int(keys.number(ratio) * steps), ratio)
    else:
        keys.write("training.warmup_ratio", keys.number(ratio) or None, ratio)
    keys.get(ratio)
    keys.every("training.checkpoint_every", keys.whole("trainer.save_freq"), "trainer.save_freq")
    key = "trainer.max_actor_ckpt_to_keep"
    keys.write("training.keep_checkpoints", keys.whole(key) or None, key)


def _optimizer(keys: PeerKeyMap) -> None:
    for native, name in (("learning_rate", "lr"), ("weight_decay", "weight_decay")):
        keys.write(f"training.{native}", keys.number(f"{OPTIM}.{name}"), f"{OPTIM}.{name}")
    if len(betas := keys.numbers(f"{OPTIM}.betas")) != 2:
        keys.reject(f"{OPTIM}.betas", "must be two numbers")
    for number, beta in enumerate(betas[:2], start=1):
        keys.write(f"training.adam_beta{number}", beta, f"{OPTIM}.betas")
    # A whole config has both spellings, of which at most one was changed.
    clips = keys.given(f"{ACTOR}.grad_clip", f"{OPTIM}.clip_grad")
    key = next((each for each, value in clips.items() if value != 1), f"{OPTIM}.clip_grad")
    keys.write("training.max_grad_norm", keys.number(key), key, *clips)
    names = (f"{OPTIM}.{name}" for name in ("warmup_style", "lr_scheduler_type", "lr_decay_style"))
    key = [*keys.given(*names), f"{OPTIM}.lr_scheduler_type"][0]
    schedules = {name: name for name in ("constant", "cosine", "linear")}
    keys.write("training.schedule", schedule := keys.choice(key, schedules, "schedule"), key)
    if schedule != "constant":
        steps = keys.native_value("training.steps")
        keys.check_equals({f"{OPTIM}.lr_decay_steps": NoEqual("it decays over the run", [steps])})
    key = f"{MODEL}.enable_gradient_checkpointing"
    keys.write("training.gradient_checkpointing", keys.flag(key), key)
    key = keys.spelling(*(f"{ACTOR}.{t}.optimizer_offload" for t in ("fsdp_config", "megatron")))
    keys.write("training.offload_optimizer", keys.flag(key) or None, key)
    keys.ignore(key, "the optimizer is offloaded if the run needs the room")


def _overlong_penalty(keys: PeerKeyMap) -> None:
    options = ("reward.reward_kwargs", "reward_model.reward_kwargs")
    for table in (
        *(f"{each}.overlong_buffer_cfg" for each in options),
        "reward_model.overlong_buffer",
    ):
        if keys.flag(f"{table}.enable"):
            length, factor = f"{table}.len", f"{table}.penalty_factor"
            penalty = {"buffer_tokens": keys.whole(length), "factor": keys.number(factor)}
            if all(penalty.values()):
                keys.write("algorithm.overlong_penalty", penalty, f"{table}.enable", length, factor)
            limit = keys.native_value("rollout.max_new_tokens")
            ends = NoEqual(f"the penalty is full at rollout.max_new_tokens, {limit}", [limit])
            keys.check_equals({f"{each}.max_resp_len": ends for each in options})


def _environments(keys: PeerKeyMap) -> None:
    """verl joins its files, so each has a share in proportion to its size."""
    train, held_out = (keys.texts(f"data.{side}_files") or [] for side in ("train", "val"))
    tables: list[dict[str, Any]] = [{"kind": "dataset"} for _ in train or [""]]
    names = distinct_names(map(file_label, [*train, *held_out[len(train) :]]))
    places = keys.environments(tables, names[: len(train)])
    grader = _grader(keys, f"{places[0]}.graders.0")
    for number, place in enumerate(places):
        path = keys.path(train[number]) if train else None
        keys.need(f"{place}.train", path, "data.train_files", "name the rows to train on")
        if number < len(held_out):
            keys.write(f"{place}.eval", keys.path(held_out[number]), "data.val_files")
        if len(places) > 1:
            keys.write(f"{place}.weight", "size")
        keys.write(f"{place}.graders", [grader])
    if train and (more := held_out[len(train) :]):
        named = zip(names[len(train) :], more, strict=True)
        keys.write("evaluation.sets", [{"name": n, "data": keys.path(path)} for n, path in named])


def _images(keys: PeerKeyMap) -> None:
    key, frozen = "data.image_key", f"{ACTOR}.freeze_vision_tower"
    column, several = keys.text(key), keys.native_value("environment")
    # A whole config lists every key, but a script that names the images' column has images.
    is_named = bool(column) and (column != "images" or not keys.given("data.video_key"))
    if is_named and isinstance(several, dict):
        keys.write("environment.images", column, key)
    elif is_named and column != "images":
        for number in range(len(several)):
            keys.write(f"environment.{number}.images", column, key)
    keys.ignore(key, "a column of this name is shown by default, in the files that have it")
    is_frozen, has_images = keys.flag(frozen), is_named or keys.names_vision_model
    if is_frozen:
        keys.write("model.train_vision", False, frozen)
    elif has_images and keys.native_value("model.lora") is None:
        keys.write("model.train_vision", True, frozen)
    elif has_images and keys.get(f"{MODEL}.exclude_modules") != ONLY_THE_TOWER:
        keys.unsupported(frozen, "only model.train_vision puts adapters on the vision tower")
    keys.ignore(frozen, "a vision tower is trained only with model.train_vision")
    for name in keys.entries(table := "data.mm_processor_kwargs"):
        if name == "max_pixels":
            keys.write("model.max_pixels", keys.positive(f"{table}.{name}"), f"{table}.{name}")
        else:
            keys.unsupported(
                f"{table}.{name}", "edit the processor's settings in a copy of the model"
            )


def _grader(keys: PeerKeyMap, native: str) -> dict[str, Any]:
    table = "custom_reward_function" if keys.get("custom_reward_function.path") else REWARD
    file, name, arguments = (f"{table}.{each}" for each in ("path", "name", "reward_kwargs"))
    manager = keys.spelling(MANAGER, "reward_manager.name")
    if isinstance(keys.get("reward_model.reward_manager"), str):
        manager = "reward_model.reward_manager"
    convention = keys.choice(manager, CONVENTIONS, "reward manager") or "verl"
    if keys.get(file) is None and (model := _reward_model(keys, native)):
        return model
    switches = "reward_model.enable reward.reward_model.enable"
    instead = "your function would call it on a server; make it a `reward_model` or `judge` grader"
    keys.check_equals({switches: NoEqual(instead, severity="error")})
    if not (path := keys.text(file)):
        if not keys.get(file):
            instead = (
                "verl picks a reward of its own by each row's data_source, and the `math` grader "
                "stands in for it with 1 or 0; with verl installed, a `python` grader can name "
                "verl.utils.reward_score:default_compute_score"
            )
            keys.unsupported(file, instead)
        return {"kind": "math", "answer": "reward_model.ground_truth"}
    if path.startswith("pkg://"):
        module = path.removeprefix("pkg://").removesuffix(".py").replace("/", ".")
    else:
        module = keys.path(path.removeprefix("file://"))
    function = keys.text(name) or DEFAULTS[f"{REWARD}.name"]
    grader = {"kind": "python", "function": f"{module}:{function}", "convention": convention}
    keys.link(f"{native}.function", *keys.given(file, name))
    keys.link(f"{native}.convention", *keys.given(manager))
    if kwargs := keys.table(arguments):
        keys.link(f"{native}.kwargs", arguments)
        grader["kwargs"] = kwargs
    return grader


def _reward_model(keys: PeerKeyMap, native: str) -> dict[str, Any] | None:
    for table in ("reward.reward_model", "reward_model"):
        if keys.flag(switch := f"{table}.enable"):
            key = keys.spelling(f"{table}.model_path", f"{table}.model.path")
            if not (model := keys.model(keys.text(key))):
                keys.reject(switch, f"needs a model; name it in `{key}`")
                keys.mark_reported(f"{native}.model")
            keys.link(f"{native}.model", *keys.given(key, switch))
            return {"kind": "reward_model", "model": model or ""}
    return None


def _evaluation(keys: PeerKeyMap) -> None:
    key = keys.spelling("rollout.test_freq", "trainer.test_freq")
    keys.every("evaluation.every", keys.whole(key), key)
    if (instances := keys.whole("data.val_max_samples") or 0) > 0:
        keys.write("evaluation.instances", instances, "data.val_max_samples")
    samples, temperature = f"{VALIDATION}.do_sample", f"{VALIDATION}.temperature"
    if keys.flag(samples) is not False and keys.number(temperature):
        keys.write("evaluation.temperature", keys.number(temperature), temperature, samples)
        keys.write("evaluation.top_p", keys.number(f"{VALIDATION}.top_p"), f"{VALIDATION}.top_p")
        keys.write("evaluation.samples", keys.positive(f"{VALIDATION}.n"), f"{VALIDATION}.n")


def _placement(keys: PeerKeyMap) -> None:
    key, nodes_key, gpus_key = f"{ROLLOUT}.name", "trainer.nnodes", "trainer.n_gpus_per_node"
    if keys.text(key) not in (None, "hf"):
        keys.use_vllm(key)
    keys.ignore(key, "the built-in engine is the default")
    nodes, gpus = keys.positive(nodes_key), keys.positive(gpus_key)
    if own := keys.given("rollout.nnodes", "rollout.n_gpus_per_node"):  # the asynchronous trainers'
        per_node = keys.positive("rollout.n_gpus_per_node") or 8
        inference = (keys.positive("rollout.nnodes") or 1) * per_node
        # Both pools are on the same nodes, if they fit.
        node = gpus + per_node if gpus + per_node <= 8 and inference == nodes * per_node else gpus
        keys.split_gpus(nodes * gpus, inference, node, *own, nodes_key, gpus_key)
        key = "async_training.staleness_threshold"
        keys.write("rollout.max_staleness", math.ceil(keys.number(key) or 0), key)
    elif keys.given(nodes_key, gpus_key):
        keys.share_gpus(nodes, gpus, nodes_key, gpus_key)
    keys.tensor_parallel(f"{ROLLOUT}.tensor_model_parallel_size")


def _tracking(keys: PeerKeyMap) -> None:
    key, project = "trainer.logger", "trainer.project_name"
    trackers = set(keys.texts(key) or ()) - {"console", "file"}
    if "tensorboard" in trackers:
        keys.write("tracking.tensorboard", True, key)
    if "wandb" in trackers:
        keys.write("tracking.wandb", {}, key)
        keys.write("tracking.wandb.project", keys.label(project), project)
    if trackers - {"tensorboard", "wandb"}:
        keys.unsupported(key, "the only trackers are W&B and TensorBoard")
    keys.ignore(key, "every step is logged to the run folder")
