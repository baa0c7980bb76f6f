"""Translates an eval file, of synth-ai's `eval` command or of the scripts that came before it."""

import re
from typing import Any

from orchestrator.dialects.key_map import KeyMap, is_count, keys_in, show_value
from orchestrator.dialects.synth import task_app
from orchestrator.dialects.synth.task_app import ONLY_THE_APP, check_achievements
from orchestrator.dialects.synth.training import API_ONLY, HOSTED, OPENAI_ONLY, matches

# Each provider's endpoint, and the variable that by custom holds its key.
PROVIDERS = {
    "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "groq": ("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
}
PREFIXED = re.compile(rf"({'|'.join(PROVIDERS)}):(.+)")
LOCAL_PROVIDERS = ("synth", "vllm", "local")

DEFAULT_TURNS = 10
MAPPED = {
    "environment.url": "task_app_url task_url",
    "environment.env_name": "env_name",
    "environment.policy_name": "policy_name",
    "environment.eval.split": "split",
    "rollout.concurrency": "concurrency",
}
# The scripts take these at the top level, and hand them to the app's policy.
LOOSE_POLICY = "thinking_mode thinking_budget reasoning_effort tool_choice"
IGNORED = {
    "a task app is found by its URL": "app_id",
    "every rollout is kept in the run folder": "trace_format return_trace trace_db",
    "only synth-ai's hosted service reads it": "metadata",
}
# A script that compares models keeps all its settings under [evaluation].
SCRIPT_ONLY = """
    parallel_episodes timeout_seconds show_progress_bars show_detailed_logging show_final_table
"""


def translate_eval(key_map: KeyMap) -> None:
    roots = ["eval", ""] if key_map.entries("eval") else [""]
    tables = [*roots, "rollout"]
    app_policies = [*keys_in(tables, "policy_config"), *keys_in(roots, "policy")]
    policies = [*app_policies, *roots]
    _served_model(key_map, policies)
    key_map.put("environment", {"kind": "synth_task_app"})
    key_map.sources["environment"] = roots[0]
    for native, names in MAPPED.items():
        key_map.copy(native, *keys_in(tables, names))
    for reason, names in IGNORED.items():
        key_map.ignore(keys_in(roots, names), reason)
    key_map.ignore(keys_in(["evaluation"], SCRIPT_ONLY), "only the script that it is for reads it")
    _seeds(key_map, roots)
    _turns(key_map, tables, policies)
    _sampling(key_map, policies)
    task_app.report_unsupported_sampling(key_map, policies)
    task_app.forward_vision(key_map, policies)
    app_environments, difficulty = keys_in(tables, "env_config"), keys_in(tables, "difficulty")
    task_app.forward_to_app(key_map, "environment.env_config", app_environments, difficulty)
    task_app.forward_to_app(
        key_map, "environment.policy_config", app_policies, keys_in(roots, LOOSE_POLICY)
    )
    _difficulties(key_map)
    check_achievements(key_map)
    key_map.warn_ignored(
        keys_in(roots, "judge judges"),
        f"no judge is asked, as {ONLY_THE_APP}",
        "grade in the app",
        unless_set=task_app.TASK_APP,
    )


def _served_model(key_map: KeyMap, tables: list[str]) -> None:
    name, provider = _model_name(key_map, keys_in(tables, "model"))
    providers, urls = (
        key_map.given(*keys_in(tables, key)) for key in ("provider", "inference_url")
    )
    if providers:
        provider = next(iter(providers.values()))
    elif matches(OPENAI_ONLY, name):
        provider = "openai"
    if urls:
        url = _base_url(key_map.first_of("topology.url", urls, "warning"))
        key_map.ignore(providers, "`inference_url` says where the model is served")
    elif isinstance(provider, str) and provider in PROVIDERS:
        url = PROVIDERS[provider][0]
        key_map.first_of("topology.url", providers, "warning")
    else:
        key_map.ignore(providers, "without an `inference_url`, the run serves the model itself")
        _check_loadable(key_map, name, providers)
        return
    key_map.sources["topology"] = (
        key_map.sources.get("topology.url") or key_map.sources["model.base"]
    )
    key_map.put("topology.engine", "openai")
    key_map.put("topology.url", url)
    # By the URL, not by `provider`: a provider's key must not go to anyone else's server.
    for endpoint, variable in PROVIDERS.values():
        if url == endpoint and not key_map.is_overridden("topology.url"):
            key_map.put("topology.api_key_env", variable)


def _model_name(key_map: KeyMap, keys: list[str]) -> tuple[Any, Any]:
    """Returns the model's name, and the provider that a name such as `groq:qwen3-32b` implies."""
    stated = key_map.given(*keys)
    if (listed := key_map.get("evaluation.models")) is not None:
        is_list = isinstance(listed, list) and listed
        stated["evaluation.models"] = listed[0] if is_list else listed
        if is_list and len(listed) > 1:
            message = (
                f"lists {len(listed)} models, but a run evaluates one, the first; "
                "run the others with `--set model.base=NAME`"
            )
            key_map.report("evaluation.models", message, "warning", unless_set=["model.base"])
    if not stated:
        key_map.report_missing(keys[-1], "model.base", "name the model to evaluate")
        return None, None
    splits = {key: _split(name) for key, name in stated.items()}
    name, provider = next(iter(splits.values()))
    if all(other == name for other, _ in splits.values()):
        key_map.link("model.base", *stated)
    else:
        key_map.first_of("model.base", stated)
    key_map.put("model.base", name)
    return name, provider


def _split(name: Any) -> tuple[Any, str | None]:
    prefixed = isinstance(name, str) and PREFIXED.fullmatch(name)
    return (prefixed[2], prefixed[1]) if prefixed else (name, None)


def _base_url(url: Any) -> Any:
    """synth-ai accepts a server's root, its `/v1` or its chat route."""
    if not isinstance(url, str) or "://" not in url:
        return url
    root, mark, query = url.partition("?")
    root = root.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return f"{root}/v1{mark}{query}"


def _check_loadable(key_map: KeyMap, name: Any, providers: dict[str, Any]) -> None:
    key, provider = next(iter(providers.items()), ("", LOCAL_PROVIDERS[0]))
    if matches(HOSTED, name) or matches(API_ONLY, name):
        key, problem = key_map.sources["model.base"], f"{show_value(name)} has no weights to load"
    elif provider not in LOCAL_PROVIDERS:
        problem = f"the endpoint of {show_value(provider)} is not known"
    else:
        return
    key_map.report(
        key,
        f"{problem}; set `inference_url` to a server that has it, or name a hub id or a folder",
        "warning",
        unless_set=["model.base", "topology.url"],
        blocks_launch=True,
    )
    if not key_map.is_overridden("topology.url"):
        key_map.mark_reported("model.base")


def _difficulties(key_map: KeyMap) -> None:
    key, native = "evaluation.difficulties", "environment.env_config.difficulty"
    listed = key_map.get(key)
    if isinstance(listed, list) and len(listed) == 1 and key_map.native_value(native) is None:
        key_map.put(native, listed[0], key)
    else:
        fix = f"run each with `--set {native}=NAME`"
        key_map.warn_ignored([key], "a run has one difficulty", fix, unless_set=[native])


def _seeds(key_map: KeyMap, roots: list[str]) -> None:
    seeds, starts = keys_in(roots, "seeds"), keys_in(roots, "seed_start")
    counts = [*keys_in(roots, "num_episodes"), "evaluation.trajectories_per_condition"]
    listed = task_app.listed_seeds(key_map, *seeds)
    if key_map.given(*seeds):
        reason = "`seeds` names the tasks" + (f", {listed} of them" if listed else "")
        key_map.warn_ignored(counts, reason, neutral=[listed], unless_set=["environment.eval"])
        key_map.warn_ignored(starts, reason, unless_set=["environment.eval"])
        return
    key_map.copy("environment.eval.first_seed", *starts)
    if key_map.copy("environment.eval.count", *counts) is None:
        message = f'`{seeds[0]}` is missing; list the tasks, or give a range such as "0-99"'
        key_map.report(seeds[0], message, unless_set=["environment.eval", "evaluation.instances"])


def _turns(key_map: KeyMap, tables: list[str], policies: list[str]) -> None:
    native = "rollout.max_turns"
    limits = key_map.given(*keys_in([*tables, *policies, "evaluation"], "max_turns"))
    calls = key_map.given(*keys_in(policies, "max_llm_calls"))
    if binding := task_app.turns_in_ops(key_map, keys_in(tables, "ops")) | calls:
        key_map.put(native, key_map.first_of(native, binding | limits, "warning"))
        return
    turns = key_map.copy(native, *limits, default=DEFAULT_TURNS)
    if (
        is_count(turns)
        and turns != DEFAULT_TURNS
        and key_map.given(*keys_in(tables[:-1], "app_id"))
    ):
        message = (
            f"is {show_value(turns)} and applies here, though synth-ai's eval command ignores it "
            f"and runs {DEFAULT_TURNS} turns; set `policy_config.max_llm_calls`, which both obey"
        )
        key_map.report(key_map.sources[native], message, "warning", unless_set=[native])


def _sampling(key_map: KeyMap, policies: list[str]) -> None:
    for name, spellings, default in task_app.SAMPLING:
        native, stated = f"evaluation.{name}", key_map.given(*keys_in(policies, spellings))
        if name == "top_p" and key_map.native_value("evaluation.temperature") == 0:
            key_map.ignore(stated, "it has no effect at temperature 0")
        elif (
            value := key_map.first_of(native, stated, "warning") if stated else default
        ) is not None:
            key_map.put(native, value)
