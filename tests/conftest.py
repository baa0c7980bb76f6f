import pytest

from tests.project import Project

# Their tests look for leftover sandboxes and containers, so they must not run side by side.
SANDBOXED = (
    "tests/sandbox/",
    "tests/environments/test_shell",
    "tests/integrations/collimate/",
    "tests/graders/code/",
    "tests/stages/test_code_runs",
    "tests/runtime/",
    "tests/docs/test_sandboxed",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(
            pytest.mark.xdist_group("sandboxed" if file.startswith(SANDBOXED) else file)
        )


@pytest.fixture(autouse=True)
def _quick_tests_stay_off_the_hub(request, monkeypatch):
    if not any(map(request.node.get_closest_marker, ("slow", "soak"))):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests import tiny  # only tests that need torch pay for importing it

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(tmp_path, tiny_model):
    return Project(tmp_path, tiny_model)
