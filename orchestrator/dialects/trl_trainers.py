"""Tells which of TRL's trainers a file is for, and translates the losses of all but GRPO's.

The defaults are TRL 1.20's. That version has no PPO, whose defaults are those of 1.12."""

import re
from typing import Any

from orchestrator.dialects.peer import NoEqual, PeerKeyMap
from orchestrator.dialects.source import refuse

STAGE = "stages.0"
GRPO_KEYS = ("reward_funcs", "num_generations", "reward_model_name_or_path", "use_vllm")
OTHER_TRAINERS_KEYS = ("packing", "max_length", "max_seq_length", "dataset_text_field")
# The keys that give a trainer away. The first trainer with one of them is taken.
OWN_KEYS = {
    "gkd": ("lmbda", "seq_kd"),
    "distillation": ("teacher_model_name_or_path",),
    "ppo": ("reward_model_path", "sft_model_path", "num_ppo_epochs", "total_episodes"),
    "grpo": GRPO_KEYS,
    "cpo": ("cpo_alpha", "simpo_gamma"),
    "reward": ("center_rewards_coefficient",),
    "dpo": ("f_divergence_type", "ld_alpha", "loss_weights", "use_weighting"),
}
WORDS = {"simpo": "cpo", "cpo": "cpo", "dpo": "dpo", "reward": "reward", "rm": "reward"}
TRAINER_DEFAULTS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dpo": {"beta": 0.1, "loss_type": ["sigmoid"], "max_length": 1024, "disable_dropout": True},
    "cpo": {
        "beta": 0.1, "loss_type": "sigmoid", "cpo_alpha": 1.0, "simpo_gamma": 0.5,
        "max_length": 1024, "disable_dropout": True,
    },
    "reward": {"learning_rate": 1e-4, "max_length": 1024, "disable_dropout": True},
    "distillation": {"beta": 1.0},
    "gkd": {
        "beta": 0.5, "lmbda": 0.5, "temperature": 0.9, "max_completion_length": 128,
        "learning_rate": 2e-5, "disable_dropout": True,
    },
    "ppo": {
        "learning_rate": 3e-6, "max_completion_length": 53, "temperature": 0.7, "kl_coef": 0.05,
        "cliprange": 0.2, "cliprange_value": 0.2, "gamma": 1.0, "lam": 0.95, "num_ppo_epochs": 4,
        "num_mini_batches": 1, "disable_dropout": True,
    },
}  # fmt: skip
PAIR_TRAINERS = ("dpo", "cpo", "reward")

NO_EQUAL_FOR_PAIRS = {
    "label_smoothing ld_alpha use_weighting rpo_alpha alpha gamma gamma_beta_ratio": NoEqual(
        "the losses are plain sigmoid, IPO and SimPO", severity="error"
    ),
    "f_divergence_type": NoEqual("the divergence is the reverse KL", ["reverse_kl"], "error"),
    "loss_weights": NoEqual("there is one loss", [[1]], "error"),
    "desirable_weight undesirable_weight": NoEqual("there is no KTO", (), "error"),
    "max_prompt_length max_completion_length": NoEqual("only `max_tokens` limits a pair", ()),
    "chat_template_path": NoEqual("put the template in model.chat_template", ()),
    "eos_token": NoEqual("a reply ends as the chat template says", ()),
}


def trainer_of(keys: PeerKeyMap) -> str:
    """A file does not name its trainer, so its keys tell, or else its name or `output_dir`."""
    keys.ignore("trainer", "it names TRL's trainer")
    if named := keys.choice("trainer", {name: name for name in TRAINER_DEFAULTS}, "trainer"):
        return str(named)
    if found := next((name for name, own in OWN_KEYS.items() if keys.given(*own)), None):
        return found
    if keys.get("lora_task_type") == "SEQ_CLS":
        return "reward"
    # A later word is nearer to what the file does, as in `zephyr-dpo-then-kto`.
    text = f"{keys.get('output_dir')} {keys.origin.path.stem} {keys.get('loss_type')}"
    words = [w for w in re.findall("[a-z]+", text.lower()) if w in (*WORDS, "sft", "kto", "orpo")]
    if words and words[-1] in WORDS:
        return WORDS[words[-1]]
    if other := keys.given(*OTHER_TRAINERS_KEYS):
        key = next(iter(other))
        message = (
            f"`{key}` belongs to another of TRL's trainers than GRPO's. If that is DPO's, add "
            f"--set trainer=dpo; the choices are {', '.join(TRAINER_DEFAULTS)}"
        )
        refuse(keys.origin.locate((key,)), message)
    return "grpo"


def pair_stage(keys: PeerKeyMap, trainer: str) -> None:
    keys.put("stages", [{"kind": "reward_model" if trainer == "reward" else "dpo"}])
    keys.write(f"{STAGE}.apply_chat_template", False)  # TRL applies it only to conversations
    if not keys.is_null("max_length"):
        keys.write(f"{STAGE}.max_tokens", keys.positive("max_length"), "max_length")
    keys.check_equals(NO_EQUAL_FOR_PAIRS)
    if trainer == "reward":
        key = "center_rewards_coefficient"
        keys.write(f"{STAGE}.center_coef", keys.number(key), key)
        return
    keys.ignore("truncation_mode", "a longer pair is left out, and not cut")
    keys.write(f"{STAGE}.beta", keys.number("beta"), "beta")
    loss, *others = keys.texts("loss_type") or ["sigmoid"]
    known = ("simpo",) if trainer == "cpo" else ("sigmoid", "ipo")
    if others or loss not in known:
        keys.unsupported("loss_type", f"rlrun has only {' or '.join(known)}, alone", "error")
        return
    keys.write(f"{STAGE}.loss", loss, "loss_type")
    if trainer == "cpo":
        keys.write(f"{STAGE}.simpo_gamma", keys.number("simpo_gamma"), "simpo_gamma")
        _require(keys, "cpo_alpha", 0, "there is no SFT term")


def distill_stage(keys: PeerKeyMap, trainer: str) -> None:
    keys.put("stages", [{"kind": "distill"}])
    key = "teacher_model_name_or_path"
    keys.need(f"{STAGE}.teacher.model", keys.model(keys.text(key)), key, "name the teacher")
    key = "teacher_model_revision"
    keys.write(f"{STAGE}.teacher.revision", keys.text(key), key)
    keys.write("algorithm.aggregation", "token_mean")
    keys.check_equals({"teacher_model_init_kwargs": NoEqual("set the keys of the stage's teacher")})
    if _require(keys, "beta", 1, "the loss is the reverse KL"):
        keys.unsupported("beta", "the KL is estimated from the sampled tokens, not summed over all")
    if trainer == "gkd" and _require(keys, "lmbda", 1, "the student writes every reply"):
        keys.ignore("seq_kd", "it applies only to replies that the student does not write")
        message = "GKD's rows end with a reply that it drops; drop that with environment.map"
        keys.report("dataset_name", message, "warning")


def ppo_algorithm(keys: PeerKeyMap) -> None:
    keys.write("algorithm.name", "ppo")
    keys.write("algorithm.kl_in", "reward")
    for native, key in {
        "kl_coef": "kl_coef",
        "clip_low": "cliprange",
        "clip_high": "cliprange",
        "critic.gamma": "gamma",
        "critic.gae_lambda": "lam",
        "critic.value_clip": "cliprange_value",
        "critic.learning_rate": "learning_rate",
    }.items():
        keys.write(f"algorithm.{native}", keys.number(key), *[key] * (key != "learning_rate"))
    # TRL's scripts start the critic from the reward model.
    keys.write("algorithm.critic.model", keys.model(keys.text("reward_model_path")))
    keys.ignore("vf_coef", "the critic has its own AdamW, which undoes a loss's weight")
    if keys.positive("num_ppo_epochs") != 1:
        keys.unsupported("num_ppo_epochs", "each rollout is used in one update")
    keys.check_equals(
        {
            "whiten_rewards": NoEqual("only the advantages are whitened"),
            "kl_estimator": NoEqual("the penalty is the log-ratio", ["k1"]),
            "missing_eos_penalty": NoEqual("see algorithm.overlong_penalty"),
            "stop_token stop_token_id": NoEqual("a reply ends at its end of turn", ["eos"]),
        }
    )


def _require(keys: PeerKeyMap, key: str, value: float, reason: str) -> bool:
    """Any other value, and maybe the default, makes it another method."""
    if keys.number(key) != value:
        keys.unsupported(key, f"{reason}, as with `{key}: {value}`", "error")
        return False
    keys.ignore(key, reason)
    return True
