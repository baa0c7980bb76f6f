"""Translates an eval file, of synth-ai's `eval` command or of the scripts that came before it."""

import re
from typing import Any

from orchestrator.integrations.synth.dialect import task_app
from orchestrator.integrations.synth.dialect.key_map import KeyMap, is_count, keys_in, show_value
from orchestrator.integrations.synth.dialect.task_app import ONLY_THE_APP, check_achievements
from orchestrator.integrations.synth.dialect.training import API_ONLY, HOSTED, OPENAI_ONLY, matches

# Each provider's endpoint, and the variable that by custom holds its key.
PROVIDERS = {
    "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "groq": ("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
}
PREFIXED = re.compile(rf"({'|'.join(PROVIDERS)}):(.+)")
LOCAL_PROVIDERS = ("synth", "vllm", "local")


def _served_model(ledger: KeyMap, tables: list[str]) -> None:
    name, provider = _model_name(ledger, keys_in(tables, "model"))
    providers, urls = (ledger.given(*keys_in(tables, key)) for key in ("provider", "inference_url"))
    if providers:
        provider = next(iter(providers.values()))
    elif matches(OPENAI_ONLY, name):
        provider = "openai"
    if urls:
        url = _base_url(ledger.choose("topology.url", urls, "warning"))
        ledger.dismiss(providers, "`inference_url` says where the model is served")
    elif isinstance(provider, str) and provider in PROVIDERS:
        url = PROVIDERS[provider][0]
        ledger.choose("topology.url", providers, "warning")
    else:
        ledger.dismiss(providers, "without an `inference_url`, the run serves the model itself")
        _check_loadable(ledger, name, providers)
        return
    ledger.sources["topology"] = ledger.sources.get("topology.url") or ledger.sources["model.base"]
    ledger.put("topology.engine", "openai")
    ledger.put("topology.url", url)
    # By the URL, not by `provider`: a provider's key must not go to anyone else's server.
    for endpoint, variable in PROVIDERS.values():
        if url == endpoint and not ledger.is_overridden("topology.url"):
            ledger.put("topology.api_key_env", variable)


def _model_name(ledger: KeyMap, keys: list[str]) -> tuple[Any, Any]:
    """The model's name, and the provider that a name such as `groq:qwen3-32b` implies."""
    stated = ledger.given(*keys)
    if (listed := ledger.get("evaluation.models")) is not None:
        is_list = isinstance(listed, list) and listed
        stated["evaluation.models"] = listed[0] if is_list else listed
        if is_list and len(listed) > 1:
            message = (
                f"lists {len(listed)} models, but a run evaluates one, the first; "
                "run the others with `--set model.base=NAME`"
            )
            ledger.report("evaluation.models", message, "warning", settled_by=["model.base"])
    if not stated:
        ledger.report_missing(keys[-1], "model.base", "name the model to evaluate")
        return None, None
    splits = {key: _split(name) for key, name in stated.items()}
    name, provider = next(iter(splits.values()))
    if all(other == name for other, _ in splits.values()):
        ledger.credit("model.base", *stated)
    else:
        ledger.choose("model.base", stated)
    ledger.put("model.base", name)
    return name, provider


def _split(name: Any) -> tuple[Any, str | None]:
    prefixed = isinstance(name, str) and PREFIXED.fullmatch(name)
    return (prefixed[2], prefixed[1]) if prefixed else (name, None)


def _base_url(url: Any) -> Any:
    """synth-ai takes a server's root, its `/v1` or its chat route."""
    if not isinstance(url, str) or "://" not in url:
        return url
    root, mark, query = url.partition("?")
    root = root.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return f"{root}/v1{mark}{query}"


def _check_loadable(ledger: KeyMap, name: Any, providers: dict[str, Any]) -> None:
    key, provider = next(iter(providers.items()), ("", LOCAL_PROVIDERS[0]))
    if matches(HOSTED, name) or matches(API_ONLY, name):
        key, fault = ledger.sources["model.base"], f"{show_value(name)} has no weights to load"
    elif provider not in LOCAL_PROVIDERS:
        fault = f"the endpoint of {show_value(provider)} is not known"
    else:
        return
    ledger.report(
        key,
        f"{fault}; set `inference_url` to a server that has it, or name a hub id or a folder",
        "warning",
        settled_by=["model.base", "topology.url"],
        blocks_launch=True,
    )
    if not ledger.is_overridden("topology.url"):
        ledger.doubt("model.base")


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
DISMISSED = {
    "a task app is found by its URL": "app_id",
    "every rollout is kept in the run folder": "trace_format return_trace trace_db",
    "only synth-ai's hosted service reads it": "metadata",
}
# A script that compares models keeps all its settings under [evaluation].
SCRIPT_ONLY = """
    parallel_episodes timeout_seconds show_progress_bars show_detailed_logging show_final_table
"""


def translate_eval(ledger: KeyMap) -> None:
    roots = ["eval", ""] if ledger.entries("eval") else [""]
    tables = [*roots, "rollout"]
    app_policies = [*keys_in(tables, "policy_config"), *keys_in(roots, "policy")]
    policies = [*app_policies, *roots]
    _served_model(ledger, policies)
    ledger.put("environment", {"kind": "synth_task_app"})
    ledger.sources["environment"] = roots[0]
    for native, names in MAPPED.items():
        ledger.take(native, *keys_in(tables, names))
    for reason, names in DISMISSED.items():
        ledger.dismiss(keys_in(roots, names), reason)
    ledger.dismiss(keys_in(["evaluation"], SCRIPT_ONLY), "only the script that it is for reads it")
    _seeds(ledger, roots)
    _turns(ledger, tables, policies)
    _sampling(ledger, policies)
    task_app.report_unsupported_sampling(ledger, policies)
    app_environments, difficulty = keys_in(tables, "env_config"), keys_in(tables, "difficulty")
    task_app.forward_to_app(ledger, "environment.env_config", app_environments, difficulty)
    task_app.forward_to_app(
        ledger, "environment.policy_config", app_policies, keys_in(roots, LOOSE_POLICY)
    )
    _difficulties(ledger)
    check_achievements(ledger)
    ledger.forgo(
        keys_in(roots, "judge judges"),
        f"no judge is asked, as {ONLY_THE_APP}",
        "grade in the app",
        settled_by=task_app.TASK_APP,
    )


def _difficulties(ledger: KeyMap) -> None:
    key, native = "evaluation.difficulties", "environment.env_config.difficulty"
    listed = ledger.get(key)
    if isinstance(listed, list) and len(listed) == 1 and ledger.written(native) is None:
        ledger.put(native, listed[0], key)
    else:
        fix = f"run each with `--set {native}=NAME`"
        ledger.forgo([key], "a run has one difficulty", fix, settled_by=[native])


def _seeds(ledger: KeyMap, roots: list[str]) -> None:
    seeds, starts = keys_in(roots, "seeds"), keys_in(roots, "seed_start")
    counts = [*keys_in(roots, "num_episodes"), "evaluation.trajectories_per_condition"]
    listed = task_app.listed_seeds(ledger, *seeds)
    if ledger.given(*seeds):
        reason = "`seeds` names the tasks" + (f", {listed} of them" if listed else "")
        ledger.forgo(counts, reason, idle=[listed], settled_by=["environment.eval"])
        ledger.forgo(starts, reason, settled_by=["environment.eval"])
        return
    ledger.take("environment.eval.first_seed", *starts)
    if ledger.take("environment.eval.count", *counts) is None:
        message = f'`{seeds[0]}` is missing; list the tasks, or give a range such as "0-99"'
        ledger.report(seeds[0], message, settled_by=["environment.eval", "evaluation.instances"])


def _turns(ledger: KeyMap, tables: list[str], policies: list[str]) -> None:
    native = "rollout.max_turns"
    limits = ledger.given(*keys_in([*tables, *policies, "evaluation"], "max_turns"))
    calls = ledger.given(*keys_in(policies, "max_llm_calls"))
    if binding := task_app.turns_in_ops(ledger, keys_in(tables, "ops")) | calls:
        ledger.put(native, ledger.choose(native, binding | limits, "warning"))
        return
    turns = ledger.take(native, *limits, default=DEFAULT_TURNS)
    if is_count(turns) and turns != DEFAULT_TURNS and ledger.given(*keys_in(tables[:-1], "app_id")):
        message = (
            f"is {show_value(turns)} and applies here, though synth-ai's eval command ignores it and "
            f"plays {DEFAULT_TURNS} turns; set `policy_config.max_llm_calls`, which both obey"
        )
        ledger.report(ledger.sources[native], message, "warning", settled_by=[native])


def _sampling(ledger: KeyMap, policies: list[str]) -> None:
    for name, spellings, default in task_app.SAMPLING:
        native, stated = f"evaluation.{name}", ledger.given(*keys_in(policies, spellings))
        if name == "top_p" and ledger.written("evaluation.temperature") == 0:
            ledger.dismiss(stated, "it has no effect at temperature 0")
        elif (value := ledger.choose(native, stated, "warning") if stated else default) is not None:
            ledger.put(native, value)
