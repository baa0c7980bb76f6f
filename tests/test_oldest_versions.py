"""The tests that lean most on `transformers` and `peft`, run on their oldest supported releases."""

import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.project import ROOT

OLDEST = Path(f"{sys.prefix}-oldest")
AGREES = (
    "tests/models/test_architectures.py::test_sampler_and_trainer_agree_with_a_plain_forward_pass"
)
ONE_BATCH = "tests/inference/test_families.py::test_a_published_family_decodes_as_one_batch"
RESUMES = "tests/launch/test_resume.py::test_a_resumed_run_equals_an_unbroken_one"
TESTS = (
    # The tuned path, and the general one with a window, with experts and with recurrent states.
    *(f"{AGREES}[{name}-1.0]" for name in ("qwen3", "gemma3", "qwen3_moe", "lfm2", "mamba")),
    # These show a cache that the model ignored, which gives the right results slowly.
    "tests/models/test_architectures.py::test_the_plain_path_uses_a_cache_wherever_that_works",
    *(f"{ONE_BATCH}[{name}-full]" for name in ("qwen3_5", "gemma4", "gpt_oss")),
    "tests/inference/test_engine.py::test_a_prompt_is_prefilled_once_and_finished_rows_are_dropped",
    "tests/inference/test_episode_cache.py::test_only_the_common_prefix_is_reused",
    # So would a kernel under another name, for which training falls back to separate rows.
    "tests/models/test_tree_forward.py::test_each_distinct_token_is_computed_once_and_the_head_sees_one",
    "tests/models/test_lora.py",
    # Without torchvision, the oldest `AutoProcessor` loads nothing, so these do without it.
    "tests/models/test_processor.py::test_the_budget_bounds_an_images_placeholders",
    "tests/rollout/test_image_prompts.py::test_the_text_of_vision_tokens_stays_text",
    # Whole runs, of experts with all weights, and of an adapter after SFT.
    f"{RESUMES}[rl-4-mixtral-variant2]",
    f"{RESUMES}[rl-3-llama-variant4]",
)


def oldest_supported(name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["optional-dependencies"]["train"])
    (requirement,) = (each for each in requirements if each.name == name)
    (floor,) = (each.version for each in requirement.specifier if each.operator == ">=")
    return Version(floor)


@pytest.mark.soak
def test_sampling_training_and_resuming_work_on_the_oldest_supported_releases():
    if not OLDEST.is_dir():
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing(f"there is no {OLDEST}; `make soak` installs it")
    installed = {each.name: each.version for each in metadata.distributions(path=[str(OLDEST)])}
    for name in ("transformers", "peft"):
        assert Version(installed[name]) == oldest_supported(name)

    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, (OLDEST, ROOT))),
        # The newer huggingface_hub names a plug-in that the older one lacks.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "xdist", "-p", "no:cacheprovider", *TESTS],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
