"""The built-in kinds of stage, environment, grader and engine. No other module lists them.

Each entry is the import path of the class that holds the kind's schema, checks and factory. The
class is imported when a config first names it, so its module must import quickly and without
torch. The config reference lists the kinds in this order.
"""

from functools import cache
from importlib import import_module
from typing import Any

STAGES = {
    "sft": "orchestrator.stages.sft:SftStage",
    "dpo": "orchestrator.stages.dpo:DpoStage",
    "reward_model": "orchestrator.stages.reward_model:RewardModelStage",
    "rl": "orchestrator.stages.rl:RlStage",
    "generate": "orchestrator.stages.generate:GenerateStage",
    "distill": "orchestrator.stages.distill:DistillStage",
    "evaluate": "orchestrator.stages.evaluate:EvaluateStage",
    "export": "orchestrator.stages.export:ExportStage",
}

ENVIRONMENTS = {
    "dataset": "orchestrator.environments.dataset:DatasetConfig",
    "arithmetic": "orchestrator.environments.arithmetic:ArithmeticConfig",
    "coding": "orchestrator.environments.coding:CodingConfig",
    "locations": "orchestrator.environments.locations:LocationsConfig",
    "shapes": "orchestrator.environments.shapes:ShapesConfig",
    "wordle": "orchestrator.integrations.games.wordle:WordleConfig",
    "sokoban": "orchestrator.integrations.games.sokoban:SokobanConfig",
    "shell": "orchestrator.environments.shell.config:ShellConfig",
    "harbor": "orchestrator.environments.harbor.config:HarborConfig",
    "python": "orchestrator.environments.python.config:PythonEnvironmentConfig",
    "agent": "orchestrator.environments.agent.config:AgentConfig",
    "synth_env": "orchestrator.integrations.synth.config:SynthEnvConfig",
    "synth_task_app": "orchestrator.integrations.synth.config:SynthTaskAppConfig",
    "verifiers": "orchestrator.integrations.verifiers.config:VerifiersConfig",
    "openenv": "orchestrator.integrations.openenv.config:OpenEnvConfig",
}

GRADERS = {
    "math": "orchestrator.graders.math.config:MathGraderConfig",
    "exact": "orchestrator.graders.exact:ExactGraderConfig",
    "regex": "orchestrator.graders.regex:RegexGraderConfig",
    "json": "orchestrator.graders.json:JsonGraderConfig",
    "length": "orchestrator.graders.length:LengthGraderConfig",
    "python": "orchestrator.graders.python:PythonGraderConfig",
    "unit_tests": "orchestrator.graders.code.unit_tests:UnitTestsGraderConfig",
    "io_tests": "orchestrator.graders.code.io_tests:IoTestsGraderConfig",
    "property": "orchestrator.graders.code.property:PropertyGraderConfig",
    "script": "orchestrator.graders.script:ScriptGraderConfig",
    "judge": "orchestrator.graders.judge:JudgeGraderConfig",
    "group_judge": "orchestrator.graders.group_judge:GroupJudgeGraderConfig",
    "reward_model": "orchestrator.reward_models.grader:RewardModelGraderConfig",
}

ENGINES = {
    "builtin": "orchestrator.inference.builtin.kind:BuiltinEngineKind",
    "vllm": "orchestrator.inference.vllm.kind:VllmEngineKind",
    "openai": "orchestrator.inference.openai_kind:OpenAIEngineKind",
}

# Files in synth-ai's dialect are translated into native configs as they are read.
DETECT_DIALECT = "orchestrator.dialects.synth.detection:detect_synth_file"
TRANSLATE_DIALECT = "orchestrator.dialects.synth.translation:translate_synth_file"

# A stage that is named by import path derives from this class.
PLUGIN_STAGE_BASE = "orchestrator.stages.base:TrainingStage"
# A config without `[[stages]]` has one stage of this kind.
DEFAULT_STAGE = "rl"
# The run's own evaluation sets are measured by a stage of this kind.
EVALUATION_STAGE = "evaluate"
# By table: a kind without required keys, which replaces an unknown one so validation can continue.
PLACEHOLDER_KINDS = {"environment": "arithmetic", "graders": "json", "stages": "sft"}


@cache
def load_kind(import_path: str) -> Any:
    module, _, name = import_path.partition(":")
    return getattr(import_module(module), name)
