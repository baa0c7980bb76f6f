from typing import Annotated

from pydantic import BeforeValidator, Field

from orchestrator.config.environments.games import SokobanConfig, WordleConfig
from orchestrator.config.environments.openenv import OpenEnvConfig
from orchestrator.config.environments.prompted import PromptedConfig
from orchestrator.config.environments.python import PythonEnvironmentConfig
from orchestrator.config.environments.shell import ShellConfig
from orchestrator.config.environments.synth import SynthEnvConfig, SynthTaskAppConfig
from orchestrator.config.environments.verifiers import VerifiersConfig
from orchestrator.config.section import lone_table_as_list

EnvironmentConfig = Annotated[
    PromptedConfig
    | WordleConfig
    | SokobanConfig
    | ShellConfig
    | PythonEnvironmentConfig
    | SynthEnvConfig
    | SynthTaskAppConfig
    | VerifiersConfig
    | OpenEnvConfig,
    Field(discriminator="kind"),
]
Environments = Annotated[list[EnvironmentConfig], BeforeValidator(lone_table_as_list)]
