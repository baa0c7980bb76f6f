"""A config on a small model, to which a test adds its `[sweep]`."""

import pytest

from tests.configs import MINIMAL, model_folder, write


@pytest.fixture
def sweep_config(tmp_path):
    model_folder(tmp_path / "model", hidden_size=56, vocab_size=100, intermediate_size=8)
    return lambda text, name="c.toml": write(
        tmp_path / name, MINIMAL.replace("org/model", "./model"), text
    )
