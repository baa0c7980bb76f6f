"""What `validate` says of the settings of `prime` and `collimate`."""

import pytest

from tests.configs import MINIMAL, faults, model_folder, write

DAEMON = "backend='collimate', urls=['unix:///run/serve.sock']"
GATEWAY = "backend='collimate', urls=['http://localhost:1'], gateway=true, api_key_env='KEY'"


@pytest.mark.parametrize(
    ("table", "key", "words"),
    [
        ("backend='prime', image='a:1', api_key_env='KEY', lifetime_minutes=5", None, None),
        (f"{DAEMON}, template='py'", None, None),
        (f"{GATEWAY}, image='a:1', build_timeout_s=5", None, None),
        (f"{GATEWAY}, requirements='lock.txt'", None, None),
        ("backend='prime', template='py'", "template", "only supported"),
        ("backend='prime', lifetime_minutes=-1", "lifetime_minutes", ""),
        ("lifetime_minutes=5", "lifetime_minutes", "only supported"),
        (DAEMON, "template", "is required"),
        (f"{DAEMON}, image='a:1'", "image", "only Collimate's gateway"),
        (f"{DAEMON}, template='py', requirements='lock.txt'", "requirements", "only Collimate's gateway"),
        (f"{GATEWAY}, image='a:1', template='py'", "image", "remove one"),
        ("backend='collimate', template='py', urls=['unix://serve.sock']", "urls", "full path"),
        ("backend='collimate', template='py', urls=['/run/serve.sock']", "urls", "not a URL"),
    ],
)  # fmt: skip
def test_a_table_is_accepted_or_its_fault_is_named(tmp_path, monkeypatch, table, key, words):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "model")
    write(tmp_path / "lock.txt", "a==1")
    path = write(tmp_path / "c.toml", MINIMAL.replace("org/model", "./model"))
    errors = [each for each in faults(path, f"sandbox={{{table}}}") if each["severity"] == "error"]
    found = [(each["key"].split(".")[1], words in each["message"]) for each in errors]
    assert found == ([(key, True)] if key else [])
