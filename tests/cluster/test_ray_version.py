import asyncio

import pytest

from orchestrator.cluster.ray.connection import RayConnection
from orchestrator.cluster.ray.installation import require_ray
from orchestrator.errors import InputError


@pytest.fixture
def install_ray(tmp_path, monkeypatch):
    def install(version):
        (tmp_path / "ray.py").touch()
        (record := tmp_path / f"ray-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: ray\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("version", ["2.51.2", "2.9.0"])
def test_a_ray_without_tokens_is_refused_before_it_starts(install_ray, version):
    install_ray(version)
    with pytest.raises(InputError, match=f"Ray {version} is too old"):
        asyncio.run(RayConnection.open("auto"))


@pytest.mark.parametrize("version", ["2.52.0", "2.100.1", "3.0.0.dev0"])
def test_a_later_ray_is_accepted(install_ray, version):
    install_ray(version)
    require_ray()
