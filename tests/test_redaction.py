import html
import json
import shlex
import uuid
from urllib.parse import quote, quote_plus

import pytest

from orchestrator.config.compute import TopologyConfig
from orchestrator.redaction import redact, redact_data, redact_settings

AWKWARD = "p@ss 'wo\"rd\\/é+9&z"


@pytest.fixture
def secret():
    """A new one for each test, since a process remembers every secret that it has seen."""
    return f"{uuid.uuid4().hex}x1"


@pytest.mark.parametrize("name", ["MY_TOKEN", "HF_TOKEN", "OPENAI_API_KEY", "PGPASSWORD", "DB_PASS", "MYSQL_PWD", "AWS_SECRET_ACCESS_KEY", "github_pat", "apiKey", "API_KEY_2", "TOKEN_FOR_SEARCH", "SERVICE_CREDENTIALS"])  # fmt: skip
def test_a_secret_looking_variable_is_replaced_by_its_name(name, secret, monkeypatch):
    monkeypatch.setenv(name, secret)
    assert redact(f"a {secret}, b{secret}") == f"a [{name}], b[{name}]"


@pytest.mark.parametrize("escape", [repr, ascii, json.dumps, quote, quote_plus, shlex.quote, html.escape, lambda s: repr(s.encode()), lambda s: json.dumps(repr([s])), lambda s: quote(s, safe="")])  # fmt: skip
def test_escaped_forms_are_redacted(escape, monkeypatch):
    monkeypatch.setenv("AWKWARD_PASSWORD", AWKWARD)
    assert redact(escape(AWKWARD)).strip("b'\"[]\\") == "AWKWARD_PASSWORD"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("MAX_TOKENS", "1048576"),
        ("USE_AUTH_TOKEN", "true"),
        ("TOKEN_BUDGET", "1000000"),
        ("DB_PASSWORD", "postgres"),
        ("OPENAI_API_KEY", "EMPTY"),
        ("PROMPT_KEY", "question"),
        ("ANTHROPIC_API_KEY", "placeholder"),
        ("OPENAI_API_KEY", "not-needed"),
        ("S3_KEY", "data/train.jsonl"),
        ("ANSWER_KEY", "final_answer_text"),
        ("SORT_KEY", "created_at"),
        ("EOS_TOKEN", "<|im_end|>"),
        ("HF_TOKEN_PATH", "cache/token-1"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/service/account-1"),
        ("SSH_KEY", "keys/deploy.pem"),
        ("TOKEN_URL", "https://example.com/oauth2/token"),
        ("GIT_AUTHOR_EMAIL", "ann@example.com"),
        ("REGISTRY", "https://example.com:4873/packages/@ann"),
        ("MONKEY", "curious-george-1"),
    ],
)
def test_ordinary_values_are_left_alone(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert redact(f"It is {value}.") == f"It is {value}."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SERVICE_KEY", "hunter2-secret-value"),
        ("SERVICE_KEY", "correct-horse-battery-staple"),
        ("SERVICE_KEY", "super-secret-token"),
        ("SERVICE_KEY", "very_secret_words"),
        ("SERVICE_API_KEY", "purple_monkey_dishwasher"),
    ],
)
def test_a_secret_made_of_words_is_redacted(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert redact(f"It is {value}.") == f"It is [{name}]."


def test_a_secret_that_is_a_word_is_redacted_where_it_is_labelled_as_one(monkeypatch):
    monkeypatch.setenv("FISH_PASSWORD", "swordfish")
    text = "A swordfish ran ['db', '--password', 'swordfish']"
    assert redact(text) == "A swordfish ran ['db', '--password', '[FISH_PASSWORD]']"


@pytest.mark.parametrize("value", ["postgres://ann:{}@db/main", "redis://:{}@db", "https://{}@example.com/a.git", "https://example.com/?api_key={}&n=1", "Server=db;Password={};Port=1", '{{"user": "ann", "secret": "{}"}}'])  # fmt: skip
def test_a_secret_within_another_value_is_redacted_alone(value, secret, monkeypatch):
    monkeypatch.setenv("SERVICE", value.format(secret))
    assert redact(f"{value.format(secret)} {secret}") == f"{value.format('[SERVICE]')} [SERVICE]"


def test_a_short_password_is_redacted_in_its_url_only(monkeypatch):
    monkeypatch.setenv("SHORT_URL", "mysql://root:root@db")
    assert redact("the root of mysql://root:root@db") == "the root of mysql://root:[SHORT_URL]@db"


def test_each_line_of_a_private_key_is_redacted(secret, monkeypatch):
    monkeypatch.setenv("PRIVATE_KEY", f"-----BEGIN-----\n{secret}\n{secret[::-1]}\n-----END-----")
    assert redact(f"line: {secret[::-1]}") == "line: [PRIVATE_KEY]"


def test_a_secret_that_another_program_cut_short_is_redacted(secret, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", f"a1{secret}")
    assert redact(f"'a1{secret[:12]}...{secret[-13:]}'") == "'[MY_TOKEN]...[MY_TOKEN]'"


def test_a_variable_that_a_config_names_as_a_key_is_a_secret(secret, monkeypatch):
    monkeypatch.setenv("OPEN_SESAME", secret)
    assert redact(secret) == secret
    TopologyConfig(api_key_env="OPEN_SESAME")
    assert redact(secret) == "[OPEN_SESAME]"


def test_a_secret_stays_one_after_its_variable_is_removed(secret, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret)
    redact("")
    monkeypatch.delenv("MY_TOKEN")
    assert redact(secret) == "[MY_TOKEN]"


def test_nested_data_keeps_its_shape_and_its_numbers(secret, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret)
    monkeypatch.setenv("PIN_SECRET", "918273645546")
    data = {secret: [(secret, 918273645546), None, 0.5]}
    assert redact_data(data) == {"[MY_TOKEN]": [("[MY_TOKEN]", 918273645546), None, 0.5]}


def test_a_config_is_shown_without_the_secrets_that_are_written_in_it(secret):
    config = {"options": {"api_key": secret, "answer_key": "gold"}, "setup": [f"export HF_TOKEN={secret[::-1]}"], "api_key_env": "JUDGE_KEY_1"}  # fmt: skip
    shown = config | {"options": {"api_key": "[api_key]", "answer_key": "gold"}, "setup": ["export HF_TOKEN=[setup]"]}  # fmt: skip
    assert redact_settings(config, config) == shown
    assert redact_settings(json.dumps(config), config) == json.dumps(shown)
