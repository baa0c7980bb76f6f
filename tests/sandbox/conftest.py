"""Tests in other folders get these fixtures with

from tests.sandbox.conftest import backend, image  # noqa: F401
"""

import pytest

from orchestrator.config.sandbox import SandboxConfig
from tests.sandbox.driving import hide_bubblewrap
from tests.sandbox.image import imported_image

SLOW = [
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("landlock", "container", "collimate-daemon")
]
# It differs from the daemon only in its routes, which quicker tests compare.
GATEWAY = pytest.param("collimate-gateway", marks=pytest.mark.soak)


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    with imported_image(tmp_path_factory.mktemp("image")) as name:
        yield name


def backend_fixture(prime_mark):
    """A fixture that gives the `SandboxConfig` of each backend in turn."""
    params = ["local", "subprocess", *SLOW, pytest.param("prime", marks=prime_mark), GATEWAY]

    @pytest.fixture(params=params)
    def backend(request, monkeypatch):
        yield from _configured(request, monkeypatch)

    return backend


# Prime runs commands as Collimate does, so among the slow tests only the conformance suite has it.
backend = backend_fixture(pytest.mark.soak)


def _configured(request, monkeypatch):
    if request.param.startswith("collimate"):
        from tests.integrations.collimate.server import serving

        with serving(gateway=request.param == "collimate-gateway") as config:
            yield config
    elif request.param == "landlock":
        hide_bubblewrap(monkeypatch)
        yield SandboxConfig()
    elif request.param == "prime":
        from tests.integrations.prime.server import serving

        with serving() as config:
            yield config
    elif request.param == "container":
        yield SandboxConfig(
            backend="container", runtime="podman", image=request.getfixturevalue("image")
        )
    else:
        yield SandboxConfig(backend=request.param)
