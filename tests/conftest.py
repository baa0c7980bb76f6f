import gc
import logging
import os
import time
from copy import copy
from functools import cache
from unittest.mock import AsyncMock

import pytest

from orchestrator import redaction
from orchestrator.runtime.hardware import usable_cpu_count
from tests.project import Project

# These start first, so that no worker is left with one of them when the others have finished.
LONGEST = (
    "tests/sandbox/",
    "tests/sweeps/test_running.py",
    "tests/test_install.py",
    "tests/gpu/",
    "tests/benchmarks/",
    "tests/training/",
    "tests/stages/",
    "tests/launch/",
    "tests/models/",
)
GC_INTERVAL_S = 60


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return usable_cpu_count() + 1  # many tests wait out a deadline


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    items.sort(key=lambda item: [not item.nodeid.startswith(start) for start in LONGEST])


def _group(item):
    """One worker runs a group. Tests that share podman's storage, or the users that Collimate's
    commands run as, must not run side by side."""
    file = item.nodeid.partition("::")[0]
    has_backend = item.get_closest_marker("slow") and {"backend", "image"} & set(item.fixturenames)
    return "backends" if has_backend or "collimate" in item.nodeid else file


def pytest_configure():
    # A full collection stops every thread for up to a second, which a test's deadline may not allow.
    gc.set_threshold(10_000, 10, 10**9)


@pytest.fixture(scope="session")
def gc_times():
    return [time.monotonic()]


@pytest.fixture(scope="module", autouse=True)
def _garbage_is_collected_between_files(gc_times):
    if time.monotonic() > gc_times[-1] + GC_INTERVAL_S:
        gc.collect()
        gc_times.append(time.monotonic())


@pytest.fixture(autouse=True)
def _the_log_level_of_a_command_ends_with_its_test():
    yield
    logging.getLogger("orchestrator").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def _a_secret_is_forgotten_after_its_test():
    """A process remembers every secret that has been in its environment. A test's id is there too,
    so a password among its parameters would be redacted in all later tests."""
    known = vars(redaction._known)
    before = {name: copy(value) for name, value in known.items() if name != "listeners"}
    yield
    known.update(before)


@pytest.fixture(autouse=True)
def _quick_tests_stay_off_the_hub(request, monkeypatch):
    if not any(map(request.node.get_closest_marker, ("slow", "soak"))):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def sandbox_cache(tmp_path_factory):
    """An empty cache folder, and a pip that has no index and none of this machine's settings."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(folder))
        patch.setenv("PIP_CONFIG_FILE", os.devnull)
        patch.setenv("PIP_NO_INDEX", "1")
        yield folder / "rlrun/environments"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests import tiny  # only tests that need torch pay for importing it

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(tmp_path, tiny_model, monkeypatch):
    # To try to fool its reward would add a fifth of a second to each of hundreds of launches.
    monkeypatch.setattr("orchestrator.validation.preflight.warn_of_gameable_rewards", AsyncMock())
    return Project(tmp_path, tiny_model)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives the folder of a family's tiny vision-language model."""
    from tests import tiny_vision

    return cache(lambda family: tiny_vision.save(tmp_path_factory.mktemp(family), family))
