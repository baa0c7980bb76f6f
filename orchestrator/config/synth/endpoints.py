"""The model of an eval file, and where it is served."""

import re
from typing import Any

from orchestrator.config.synth.ledger import Ledger, show, within
from orchestrator.config.synth.models import API_ONLY, HOSTED, OPENAI_ONLY, matches

# Each provider's endpoint, and the variable that by custom holds its key.
PROVIDERS = {
    "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "groq": ("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
}
PREFIXED = re.compile(rf"({'|'.join(PROVIDERS)}):(.+)")
LOCAL_PROVIDERS = ("synth", "vllm", "local")


def served_model(ledger: Ledger, tables: list[str]) -> None:
    name, provider = _model(ledger, within(tables, "model"))
    providers, urls = (ledger.given(*within(tables, key)) for key in ("provider", "inference_url"))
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


def _model(ledger: Ledger, keys: list[str]) -> tuple[Any, Any]:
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


def _check_loadable(ledger: Ledger, name: Any, providers: dict[str, Any]) -> None:
    key, provider = next(iter(providers.items()), ("", LOCAL_PROVIDERS[0]))
    if matches(HOSTED, name) or matches(API_ONLY, name):
        key, fault = ledger.sources["model.base"], f"{show(name)} has no weights to load"
    elif provider not in LOCAL_PROVIDERS:
        fault = f"the endpoint of {show(provider)} is not known"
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
