import tomli_w

from orchestrator.config.run import Config


def to_toml(config: Config) -> str:
    """The config with every default and path resolved. It loads back to an equal one."""
    document = config.model_dump(exclude_none=True)
    if len(document["environment"]) == 1:
        (document["environment"],) = document["environment"]
    return tomli_w.dumps(document)
