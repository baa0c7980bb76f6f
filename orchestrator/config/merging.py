"""Merges one document into another: a file into its base, or a stage's overrides into the run."""

from collections.abc import Iterable
from typing import Any

from orchestrator.config.algorithm import LIMIT_KEYS, PRESET_KEYS
from orchestrator.config.registry import ENGINES, load_kind
from orchestrator.config.stages import STAGE_SECTIONS
from orchestrator.config.training import ALTERNATIVES


def merge_documents(base: Any, child: Any, name: str = "") -> Any:
    """Tables merge key by key, unless their kinds differ. Any other value is replaced. The result
    shares no table or list with `child`. `name` is the key that holds the two."""
    if isinstance(child, list):
        return [merge_documents(None, item) for item in child]
    if not isinstance(child, dict):
        return child
    if not isinstance(base, dict) or (
        "kind" in base and child.get("kind", base["kind"]) != base["kind"]
    ):
        base = {}
    if name == "training":
        base = _without(base, *alternatives_to(child))
    return base | {key: merge_documents(base.get(key), value, key) for key, value in child.items()}


def alternatives_to(keys: Iterable[str]) -> list[str]:
    """The keys of `[training]` that these replace, as `epochs` replaces `steps`."""
    others = ALTERNATIVES | {second: first for first, second in ALTERNATIVES.items()}
    return [others[key] for key in keys if key in others]


def overrides_of(stage: Any) -> dict[str, Any]:
    return (
        {key: stage[key] for key in STAGE_SECTIONS if key in stage}
        if isinstance(stage, dict)
        else {}
    )


def stage_document(run: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The run's document with one stage's overrides applied. The run's gates are left out, since
    they apply only to its final result."""
    base = _without(run, "stages", "sweep", "tags")
    if "evaluation" in base:
        base["evaluation"] = _without(base["evaluation"], "gate")
    if isinstance(base.get("environment"), list) and len(base["environment"]) == 1:
        (base["environment"],) = base["environment"]
    inherited, own = base.get("algorithm"), overrides.get("algorithm")
    if isinstance(inherited, dict) and isinstance(own, dict):
        # Settings that belong to the run's preset or loss do not carry over to a different one.
        if own.get("name", inherited.get("name")) != inherited.get("name"):
            base["algorithm"] = _without(inherited, *PRESET_KEYS)
        elif "loss" in own and own["loss"] != inherited.get("loss"):
            base["algorithm"] = _without(inherited, *LIMIT_KEYS)
    return dict(merge_documents(_for_other_model(base, overrides), overrides))


def _for_other_model(run: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Another model inherits none of the settings of the run's own, such as its chat template. Nor
    does an endpoint, which also inherits nothing of how the run shares out its hardware."""

    def new_value(table: str, key: str) -> Any:
        own, whole = overrides.get(table), run.get(table, {})
        if isinstance(own, dict) and isinstance(whole, dict) and own.get(key) != whole.get(key):
            return own.get(key)
        return None

    if new_value("model", "base"):
        run = _without(run, "model")
    engine = ENGINES.get(str(new_value("topology", "engine")))
    if engine and load_kind(engine).is_remote:
        run = _without(run, "topology")
        if isinstance(model := run.get("model"), dict):
            run["model"] = _without(model, *model.keys() - {"base"})
        for table, key in (("rollout", "max_staleness"), ("compute", "nodes")):
            run |= {table: _without(run[table], key)} if table in run else {}
    return run


def _without(table: Any, *keys: str) -> Any:
    return {k: v for k, v in table.items() if k not in keys} if isinstance(table, dict) else table
