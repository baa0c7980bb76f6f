from tests.sandbox.conftest import backend, image  # noqa: F401
