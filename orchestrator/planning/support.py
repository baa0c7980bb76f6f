"""Settings that the schema knows and this version can't honour. None is ever ignored."""

from collections.abc import Iterator

from orchestrator.config.run import Config


def unsupported_settings(config: Config) -> Iterator[str]:
    compute, topology = config.compute, config.topology
    if compute.gpu_count and compute.gpu_count > 1:
        yield f"compute.gpu_count: {compute.gpu_count} is not supported yet; a run uses one GPU"
    settings = {
        "rollout": config.rollout.model_dump(include={"max_staleness"}, exclude_defaults=True),
        "compute": compute.model_dump(exclude={"gpu_type", "gpu_count"}, exclude_defaults=True),
        "topology": topology.model_dump(exclude_defaults=True),
    }
    if config.sandbox.model_dump(exclude_defaults=True):
        yield "sandbox.backend: choosing one is not supported yet; no grader runs a model's code"
    for section, changed in settings.items():
        for key, value in changed.items():
            yield (
                f"{section}.{key}: {value!r} is not supported yet; a run is one process that "
                "samples with the built-in engine and trains in turn"
            )
