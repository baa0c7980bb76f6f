import os

import pytest

from orchestrator.errors import InputError
from orchestrator.sandbox.cache import cache_folder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_only_its_owner_can_write_to_it_whatever_the_umask():
    mask = os.umask(0)
    try:
        folder = cache_folder("environments")
    finally:
        os.umask(mask)
    assert [each.stat().st_mode & 0o777 for each in (folder, folder.parent)] == [0o755] * 2


@pytest.mark.skipif(os.getuid(), reason="it gives a folder to another user")
@pytest.mark.parametrize("planted", ["rlrun", "rlrun/environments"])
def test_a_cache_that_another_user_made_in_a_shared_folder_is_refused(tmp_path, planted):
    (tmp_path / planted).mkdir(parents=True)
    os.chown(tmp_path / planted, 4321, 4321)
    with pytest.raises(InputError, match="belongs to another user"):
        cache_folder("environments")
    os.chown(tmp_path, 4321, 4321)  # now it is that user's own cache, which they have handed over
    assert cache_folder("environments").is_dir()
