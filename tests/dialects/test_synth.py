import copy
import datetime
import random
import tomllib

import pytest

from orchestrator.config.keys import join_key, split_key
from orchestrator.config.run import Config
from orchestrator.config.section import SourcedStr
from orchestrator.dialects.synth.detection import detect_synth_file
from orchestrator.dialects.synth.translation import translate_synth_file
from orchestrator.dialects.writing import mapping_lines, native_text

SOURCES = {
    "rl": """
        algorithm = { type = "online", method = "policy_gradient", variety = "gspo" }
        services.task_url = "http://localhost:8101"
        model = { base = "org/small", trainer_mode = "lora", label = "first" }
        lora = { r = 8, alpha = 16, dropout = 0.0, target_modules = ["all-linear"] }
        data = { split = "train", seed_start = 100, evaluation_split = "test" }
        compute = { gpu_type = "H100", gpu_count = 4 }
        vllm = { tensor_parallel_size = 2, max_model_len = 4096 }
        reference = { placement = "none", port = 8002 }
        evaluation = { instances = 3, every_n_iters = 5, seeds = [0, 1, 2] }
        rubric = { enabled = false, weights = { env = 1.0 } }
        tags.team = "a"
        [topology]
        gpus_for_vllm = 2
        gpus_for_training = 2
        tensor_parallel = 2
        [rollout]
        env_name = "crafter"
        max_turns = 2
        episodes_per_batch = 30
        ops = ["agent", "env"]
        env_config = { difficulty = "easy", step_rewards = { weights = { eat_cow = 1.0 } } }
        policy_config = { temperature = 0.9, use_tools = true }
        [training]
        num_epochs = 2
        iterations_per_epoch = 10
        batch_size = 6
        group_size = 5
        max_turns = 2
        learning_rate = 5e-6
        weight_sync = { enable = true, targets = ["policy"] }
    """,
    "sft": """
        algorithm = { type = "offline", method = "sft", variety = "fft" }
        job = { model = "org/small", data = "rows.jsonl" }
        compute = { gpu_type = "H100", gpu_count = 2, nodes = 1 }
        data = { validation_path = "held.jsonl", topology = {} }
        training = { mode = "sft_offline", use_qlora = false, validation = { enabled = true, eval_steps = 5 } }
        [hyperparameters]
        n_epochs = 3
        per_device_batch = 2
        gradient_accumulation_steps = 4
        sequence_length = 512
        parallelism = { bf16 = true, fp16 = false, use_deepspeed = true }
    """,
    "eval": """
        [eval]
        app_id = "maze"
        task_app_url = "http://localhost:8101"
        model = "llama3:8b"
        seeds = "10-19"
        max_turns = 10
        env_config.size = 3
        policy_config = { inference_url = "http://localhost:11434", temperature = 0.5, use_vision = false }
    """,
}


def edited(kind, edits=""):
    """A source with the TOML of `edits` merged in, where the value "-" removes a key."""
    document = tomllib.loads(SOURCES[kind])
    for (*path, name), value in leaves(tomllib.loads(edits)):
        table = document
        for part in path:
            table = table.setdefault(part, {})
        table[name] = value
        if value == "-":
            del table[name]
    return document


def translated(kind, edits="", overridden=()):
    return translate_synth_file(edited(kind, edits), kind, overridden)


def leaves(table, path=()):
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*path, name))
        else:
            yield (*path, name), value


def native_at(translation, key):
    node = translation.native
    for part in split_key(key):
        node = node[int(part)] if isinstance(node, list) else node.get(part)
    return node


@pytest.mark.parametrize("kind", SOURCES)
def test_a_consistent_source_gives_a_valid_config_and_no_findings(kind):
    assert detect_synth_file(edited(kind)) == kind
    translation = translated(kind)
    assert translation.issues == ()
    Config.model_validate(translation.native)
    assert tomllib.loads(native_text(translation)) == translation.native


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("", None),
        ("training = { steps = 5, batch_size = 8, num_epochs = 2 }", None),
        ('compute = { gpu_type = "H100", gpu_count = 8 }', None),
        ('model = "org/name"\nenvironment = {}', None),
        ('model = "org/name"\nseeds = [1]\nenvironment = { knd = "dataset" }', None),
        ('model = "org/name"\nmax_turns = 3', None),
        ('model.base = "org/name"\nalgorithm.type = "gspo"\neval.instances = 4\nlora.r = 8', None),
        ("topology = { gpus_for_vllm = 2, gpus_for_training = 2 }", None),
        ('services.task_url = "http://localhost"\n[[environment]]\nkind = "synth_task_app"', None),
        ('extends = "base.toml"\njob.model = "org/name"', None),
        ('job.model = "org/name"', "sft"),
        ('services.task_url = "http://localhost"', "rl"),
        ('policy.model_name = "org/name"', "rl"),
        ('environment.task_app_id = "red"\npolicy.model = "x"\ntraining.batch_size = 2', "rl"),
        ('type = "rl"\nmodel = "org/name"\nnum_episodes = 5\nrollout.env_name = "x"', "eval"),
        ('model = "org/name"\nseeds = "0-9"', "eval"),
        ('evaluation = { models = ["a"], trajectories_per_condition = 2 }', "eval"),
    ],
)
def test_recognition(text, kind):
    assert detect_synth_file(tomllib.loads(text)) == kind


@pytest.mark.parametrize(
    ("kind", "edits", "key", "value"),
    [
        ("rl", "", "training.steps", 20),
        ("rl", "", "training.updates_per_step", 1),
        ("rl", "", "rollout.max_new_tokens", 512),
        ("rl", "", "rollout.top_p", 1),
        ("rl", "policy.top_p = 0.9", "rollout.top_p", 1),
        ("rl", "policy.top_p = 1.5", "rollout.top_p", 1.5),
        ("rl", 'topology = "-"\nvllm = "-"\ncompute.gpu_count = 1', "rollout.top_p", 1),
        ("rl", "", "model.lora", {"rank": 8, "alpha": 16}),
        ("rl", "", "environment.policy_config", {"use_tools": True}),
        ("rl", "", "environment.train", {"split": "train", "first_seed": 100}),
        ("rl", "", "topology.type", "single_node_split"),
        ("rl", "compute.nodes = 2", "topology.type", "multi_node"),
        (
            "rl",
            'topology = "-"\nvllm = "-"\ncompute.gpu_count = 1',
            "topology",
            {"type": "colocated"},
        ),
        (
            "rl",
            'topology = "-"\ncompute.topology.gpus_for_vllm = 3',
            "topology.gpus_for_inference",
            3,
        ),
        ("rl", "compute.topology.gpus_for_vllm = 3", "topology.gpus_for_inference", 2),
        ("rl", 'model = "-"\npolicy.model_name = "org/new"', "model.base", "org/new"),
        ("rl", 'lora = "-"\ntraining.lora.r = 4', "model.lora", {"rank": 4}),
        ("rl", "training.group_size = -1", "rollout.group_size", -1),
        ("rl", "evaluation.instances = 50", "evaluation.instances", 3),
        ("sft", "", "stages.0.batch_size", 16),
        ("sft", "", "model", {"base": "org/small", "dtype": "bfloat16"}),
        ("sft", "", "evaluation.every", 5),
        ("sft", "", "environment", None),
        (
            "sft",
            'hyperparameters = { per_device_batch = "-", batch_size = 3 }',
            "stages.0.batch_size",
            24,
        ),
        (
            "sft",
            'hyperparameters = { gradient_accumulation_steps = "-", global_batch = 64 }',
            "stages.0.batch_size",
            64,
        ),
        ("sft", 'job.data_path = "other.jsonl"', "stages.0.data", "rows.jsonl"),
        ("sft", "training.validation.enabled = false", "stages.0.validation_data", None),
        (
            "sft",
            'algorithm.variety = "lora"\nhyperparameters.lora_rank = 4',
            "model.lora",
            {"rank": 4},
        ),
        ("eval", "", "topology", {"engine": "openai", "url": "http://localhost:11434/v1"}),
        (
            "eval",
            'eval.policy_config.inference_url = "http://localhost/a/v1/chat/completions"',
            "topology.url",
            "http://localhost/a/v1",
        ),
        ("eval", 'eval.provider = "openai"', "topology.api_key_env", None),
        (
            "eval",
            'eval.model = "groq:big"\neval.policy_config = "-"',
            "topology.api_key_env",
            "GROQ_API_KEY",
        ),
        ("eval", 'eval.model = "groq:big"', "model.base", "big"),
        ("eval", 'eval.provider = "synth"\neval.policy_config = "-"', "topology", None),
        (
            "eval",
            'eval.seeds = "0-99999999999"',
            "environment.eval",
            {"first_seed": 0, "count": 10**11},
        ),
        (
            "eval",
            'eval = { seeds = "-", num_episodes = 4, seed_start = 7 }',
            "environment.eval",
            {"first_seed": 7, "count": 4},
        ),
        (
            "eval",
            "eval.temperature = 0.1\neval.policy.temperature = 0.2",
            "evaluation.temperature",
            0.5,
        ),
        ("eval", "eval.max_tokens = 1\neval.policy.max_tokens = 2", "evaluation.max_new_tokens", 2),
        (
            "eval",
            "eval.policy_config = { temperature = 0.0, top_p = 0.5 }",
            "evaluation.top_p",
            None,
        ),
        ("eval", "eval.policy_config.max_llm_calls = 4", "rollout.max_turns", 4),
        (
            "eval",
            'eval.ops = ["agent", "env", "agent", "env"]\neval.policy_config.max_llm_calls = 4',
            "rollout.max_turns",
            2,
        ),
        (
            "eval",
            'eval.difficulty = "hard"',
            "environment.env_config",
            {"size": 3, "difficulty": "hard"},
        ),
    ],
)
def test_mapping(kind, edits, key, value):
    assert native_at(translated(kind, edits), key) == value


@pytest.mark.parametrize(
    ("kind", "edits", "severity", "key", "says"),
    [
        (
            "rl",
            "training.max_turns = 8",
            "error",
            "rollout.max_turns",
            "is 2, but `training.max_turns` is 8",
        ),
        ("rl", "policy.top_p = 0.9", "warning", "policy.top_p", "is not applied: vLLM's logprobs"),
        ("rl", "policy.temperature = 0.2", "error", "rollout.policy_config.temperature", "is 0.2"),
        (
            "rl",
            "vllm.tensor_parallel_size = 1",
            "error",
            "topology.tensor_parallel",
            "`vllm.tensor_parallel_size` is 1",
        ),
        ("rl", "compute.topology.gpus_for_vllm = 3", "error", "topology.gpus_for_vllm", "is 3"),
        (
            "rl",
            "rollout.episodes_per_batch = 2",
            "error",
            "rollout.episodes_per_batch",
            "less than one group",
        ),
        (
            "rl",
            "rollout.episodes_per_batch = 6",
            "warning",
            "rollout.episodes_per_batch",
            "6 x 5 = 30",
        ),
        (
            "rl",
            "training.batch_size = 2\nrollout.episodes_per_batch = 2",
            "warning",
            "rollout.episodes_per_batch",
            "2 x 5 = 10",
        ),
        (
            "rl",
            "rollout.episodes_per_batch = 999",
            "warning",
            "rollout.episodes_per_batch",
            "6 x 5 = 30",
        ),
        (
            "rl",
            "data.episodes_per_iteration = 14",
            "error",
            "data.episodes_per_iteration",
            "less than",
        ),
        ("rl", "topology.gpus_for_ref = 1", "error", "topology.gpus_for_ref", '"none"'),
        (
            "rl",
            'reference.placement = "dedicated"',
            "error",
            "reference.placement",
            "`gpus_for_ref` of 1",
        ),
        ("rl", "evaluation.instances = 50", "warning", "evaluation.instances", "has 3 entries"),
        ("rl", 'model.trainer_mode = "lroa"', "error", "model.trainer_mode", "did you mean `lora`"),
        ("rl", 'model.trainer_mode = "full"', "warning", "lora.r", "trains all weights"),
        ("rl", 'model.trainer_mode = "qlora"', "warning", "model.trainer_mode", "no QLoRA"),
        ("rl", 'model.base = "ft:123"', "error", "model.base", "cannot be trained"),
        ("rl", 'model.source = "org/other"', "error", "model.base", "keep only one"),
        ("rl", "lora.dropout = 0.1", "warning", "lora.dropout", "not applied"),
        ("rl", "rubric.enabled = true", "warning", "rubric.enabled", "judge"),
        (
            "rl",
            "training.rewards.step_rewards_enabled = true",
            "warning",
            "training.rewards.step_rewards_enabled",
            "not applied",
        ),
        (
            "rl",
            "training.weight_sync.enable = false",
            "error",
            "training.weight_sync.enable",
            "write true",
        ),
        (
            "rl",
            "training.weight_sync_interval = 4",
            "warning",
            "training.weight_sync_interval",
            "every step",
        ),
        ("rl", "training.num_epochs = 0", "error", "training.num_epochs", "1 or more"),
        ("rl", 'training.group_size = "-"', "error", "training.group_size", "missing"),
        (
            "rl",
            "training.log_intervall = 1",
            "error",
            "training.log_intervall",
            "did you mean `log_interval`",
        ),
        ("rl", "evaluaton = { a = 1, b = 2 }", "error", "evaluaton", "did you mean `evaluation`"),
        ("rl", "zebra = { a = 1, b = 2 }", "warning", "zebra", "unknown key"),
        ("rl", "training.gpu_count = 4", "warning", "training.gpu_count", "`compute.gpu_count`"),
        (
            "rl",
            "rollout.policy_config.temprature = 1",
            "warning",
            "rollout.policy_config.temprature",
            "did you mean `temperature`",
        ),
        (
            "rl",
            "rollout.env_config.step_rewards.weights.eat_cows = 1",
            "warning",
            "rollout.env_config.step_rewards.weights.eat_cows",
            "`eat_cow`",
        ),
        ("rl", "reference = 3", "error", "reference", "should be a table"),
        ("sft", 'job.model = "gpt-4o"', "error", "job.model", "API"),
        ("sft", 'training.mode = "lora"', "error", "algorithm.variety", "choose one"),
        ("sft", "hyperparameters.world_size = 8", "error", "hyperparameters.world_size", "2 GPUs"),
        (
            "sft",
            "hyperparameters.global_batch = 64",
            "error",
            "hyperparameters.global_batch",
            "is 16",
        ),
        (
            "sft",
            "hyperparameters.parallelism.fp16 = true",
            "error",
            "hyperparameters.parallelism.fp16",
            "choose one",
        ),
        (
            "eval",
            'eval.policy_config.model = "other"',
            "error",
            "eval.policy_config.model",
            "llama3:8b",
        ),
        ("eval", 'eval.seeds = "9-1"', "error", "eval.seeds", "rising range"),
        ("eval", 'eval.seeds = "-"', "error", "eval.seeds", "missing"),
        ("eval", "eval.max_turns = 50", "warning", "eval.max_turns", "runs 10 turns"),
        ("sft", 'job.modalities = ["audio"]', "warning", "job.modalities", "text and images"),
        (
            "eval",
            'eval.model = "rl:1"\neval.policy_config = "-"',
            "warning",
            "eval.model",
            "no weights",
        ),
    ],
)
def test_one_fault_gives_one_finding(kind, edits, severity, key, says):
    (finding,) = translated(kind, edits).issues
    assert (finding.severity, finding.key) == (severity, key)
    assert says in finding.message


@pytest.mark.parametrize(
    "name", ["openai/gpt-oss-20b", "gpt2", "EleutherAI/gpt-j-6b", "org/o1-like"]
)
def test_open_models_with_familiar_names_can_be_trained(name):
    assert translated("sft", f'job.model = "{name}"').issues == ()


@pytest.mark.parametrize(
    ("edits", "override"),
    [
        ("training.max_turns = 8", "rollout.max_turns"),
        ('model.base = "ft:123"', "model.base"),
        ("rollout.episodes_per_batch = 2", "rollout.group_size"),
        ('rollout.env_name = "-"', "environment.0.env_name"),
        ('rollout.env_name = "-"\nrubric.enabled = true', "environment.kind"),
        ('rollout.env_name = "-"\nrubric.enabled = true', "environment"),
    ],
)
def test_an_override_settles_its_own_findings_only(edits, override):
    assert translated("rl", edits, ["seed", "environment.url"]).issues
    assert not translated("rl", edits, [override]).issues


def test_native_keys_point_back_at_the_source():
    sources = translated("rl").sources
    assert sources["rollout.prompts_per_step"] == "training.batch_size"
    assert sources["rollout.temperature"] == "rollout.policy_config.temperature"
    assert sources["topology.gpus_for_inference"] == "topology.gpus_for_vllm"


def test_paths_keep_their_folder():
    document = edited("sft")
    document["job"] = {name: SourcedStr(text) for name, text in document["job"].items()}
    translation = translate_synth_file(document, "sft")
    assert native_at(translation, "model.base") is document["job"]["model"]
    (stage,) = tomllib.loads(native_text(translation))["stages"]
    assert (stage["data"], stage["validation_data"]) == ("rows.jsonl", "held.jsonl")
    assert native_at(translation, "stages.0.data") is document["job"]["data"]


@pytest.mark.parametrize(
    "edits",
    [
        'eval.policy.headers.X-Team = "hunter2"',
        'eval.policy_config.api_key = "hunter2"',
        'eval.env_config.servers = [{ auth_token = "hunter2" }]',
        'eval.env_config.login = "Bearer hunter2"',
        'eval.task_app_url = "http://me:hunter2@localhost"',
        'eval.policy_config.inference_url = "http://localhost?api_key=hunter2"',
    ],
)
def test_secrets_are_reported_but_never_copied(edits):
    translation = translated("eval", edits)
    assert "hunter2" not in repr(translation) + native_text(translation)
    (finding,) = translation.issues
    assert edits.startswith(f"{finding.key}."), "the secret's own line would be quoted"


def test_a_source_key_stays_inside_its_comment():
    document = edited("rl") | {"a\nseed = 5\r\x1b\x7f\u2028": 1}
    translation = translate_synth_file(document, "rl")
    assert tomllib.loads(native_text(translation)) == translation.native
    assert all(line.isprintable() for line in mapping_lines(translation))


def test_nesting_has_no_limit_that_raises():
    document = edited("rl")
    table = document["rollout"]["env_config"]
    for _ in range(5000):
        table = table.setdefault("a", {})
    translation = translate_synth_file(document, "rl")
    assert [finding.severity for finding in translation.issues] == ["error"]
    native_text(translation)


ODD_VALUES = [
    *(0, -1, 1, 7, 2**63 - 1, 16**5000, 0.5, float("inf"), float("nan"), True, False),
    *("", "x", "0-99999999999", "9" * 5000, "ft:1", "groq:x", "lora", "qlora", "dedicated", "a\nb"),
    *([], [[]], [1, "a"], [{"a": 1}], ["agent", "env"], {}, {"": {}}, {"a.b": {"0": 1}}),
    *(datetime.date(2020, 1, 1), datetime.time(1, 2), [datetime.datetime(2020, 1, 1)]),
]


def mutated(document, rng, keys):
    document = copy.deepcopy(document)
    for _ in range(rng.randint(1, 5)):
        parts = rng.choice(keys)
        *path, name = parts[: rng.choice([len(parts), rng.randint(1, len(parts))])]
        table = document
        for part in path:
            if not isinstance(table.get(part), dict):
                table[part] = {}
            table = table[part]
        old, roll = table.pop(name, 1), rng.random()
        if roll < 0.7:
            table[name] = copy.deepcopy(rng.choice(ODD_VALUES))
        elif roll < 0.85:
            table[name[1:]] = old
    return document


def check_translation(document, kind):
    detect_synth_file(document)
    before = copy.deepcopy(document)
    translation = translate_synth_file(document, kind)
    assert document == before
    assert [each.key for each in translation.mappings] == [join_key(k) for k, _ in leaves(document)]
    assert all(bool(each.native) != bool(each.reason) for each in translation.mappings)
    assert all(";" in finding.message for finding in translation.issues)
    assert tomllib.loads(native_text(translation)).keys() == translation.native.keys()
    return translation


@pytest.mark.parametrize("kind", SOURCES)
def test_no_mutation_raises_or_loses_a_key(kind):
    rng = random.Random(kind)
    documents = [edited(each) for each in SOURCES]
    keys = [parts for document in documents for parts, _ in leaves(document)]
    for _ in range(100):
        check_translation(mutated(edited(kind), rng, keys), kind)
