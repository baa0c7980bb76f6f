"""Keeps the secrets in environment variables out of what is saved, logged or shown to a model.

A secret is replaced by its variable's name in brackets, such as `[MY_TOKEN]`. Redact a text before
cutting or tokenising it.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import quote, quote_plus, unquote

Data = TypeVar("Data")
Span = tuple[int, int, str]
"""The start and the end of a part of a text, and what replaces it."""
Listener = Callable[[str, str, bool], None]
"""Takes the arguments of `learn_secret`."""

MIN_CHARACTERS = 6
# Another program may have cut a secret short. This many characters of either end identify it.
END_CHARACTERS = 12
# A server may quote part of a key: this many characters from its start, or from within it.
KEY_PREFIX, KEY_PIECE = 6, 8

SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|SECRET|PRIVATE)KEY"
    r"|(API|ACCESS|AUTH)_TOKENS|_PWD|_(KEYS?|PW|PAT|AUTH|AUTHORIZATION|BEARER|JWT|COOKIE|CREDS"
    r"|WEBHOOK))\d*_|_PASS_?\d*_$"
)
SETTING_NAME = re.compile(
    r"_(FILE|PATH|DIR|SOCK|NAME|USER|USERNAME|HOST|ENV|VAR|TYPE|MODE|METHOD|MODEL|FIELD|COLUMN)_$"
    r"|_(PUBLIC|PROJECT|CACHE|SORT|PRIMARY|PARTITION)_KEY_|_(BOS|EOS|PAD|UNK|MASK|STOP)_TOKEN_"
)
WORD_OR_NUMBER = re.compile(
    r"[A-Z]?[a-z]{1,10}|[A-Z]{1,10}|[a-z]{1,10}_[a-z]{1,10}|-?[\d.]{1,11}|<\S{1,20}>"
)
PLACEHOLDER = re.compile(
    r"(?i)placeholder|unnecessary|not?[-_ ](key[-_ ])?(needed|required|used|set|key)"
)
# Such a variable often names a field, as `ANSWER_KEY=final_answer_text` does.
FIELD_SETTING = re.compile(
    r"(?!.*(?i:api|access|private|secret|token|pass))\w+_KEY=[a-z]{1,10}(_[a-z]{1,10}){2}"
)
LABEL = r"(?i:token|secret|passw(?:or)?d|pass|pwd|key|bearer|auth)\W{1,8}"
URL_LOGIN = re.compile(r"://([^\s:/@]*)(?::(?!\d{1,5}[/?])(\S+))?@")  # a port is no password
ASSIGNMENT = re.compile(r"""\b(\w{1,60})(?:=|["']:\s*)["']?([^\s&;,"']+)""")
LONG_PART = re.compile(r"[\w+/=.~-]{16,}")

ESCAPES: tuple[Callable[[str], str], ...] = (
    lambda text: repr(text)[1:-1],
    lambda text: ascii(text)[1:-1],
    lambda text: repr(text + '"')[1:-2],  # as within a text that has both kinds of quote
    lambda text: repr(os.fsencode(text))[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: text.replace("/", r"\/"),
    lambda text: quote(os.fsencode(text)),
    lambda text: quote(os.fsencode(text), safe=""),
    lambda text: quote_plus(os.fsencode(text)),
    lambda text: re.sub("%[0-9A-F]{2}", lambda code: code[0].lower(), text),
    lambda text: shlex.quote(text + " ")[1:-2],
    lambda text: import_module("html").escape(text),  # it loads two thousand entities
)


def redact(text: str) -> str:
    return _redacted(text, _known.secrets())


def redact_data(value: Data) -> Data:
    """A copy of nested dicts, lists and tuples in which every string is redacted, keys too."""
    return _redacted_data(value, _known.secrets())


def redact_settings(value: Data, *configs: dict[str, Any]) -> Data:
    """Like `redact_data`, for a config or its text. It also hides the values that `configs` have
    under a key that looks secret, such as `api_key`, or in `export MY_TOKEN=...`."""
    own = (
        secret
        for config in configs
        for key, text in _settings(config)
        for secret in _secrets_in(key, text, is_marked=False)
    )
    return _redacted_data(value, [*own, *_known.secrets()])


def redact_key(text: str, key: str) -> str:
    """Redacts the message of a server that was sent `key`, and may quote only a part of it."""
    pieces = {key[n : n + KEY_PIECE] for n in range(len(key) - KEY_PIECE + 1)} | {key[:KEY_PREFIX]}
    found = ((start, piece) for piece in pieces - {""} for start in _starts(text, piece))
    return redact(_replaced(text, ((start, start + len(piece), "[key]") for start, piece in found)))


def mark_secret(variable: str) -> None:
    """Treats this variable as a secret from now on, whatever its name looks like."""
    _known.learn(variable, os.environ.get(variable, ""), is_marked=True)


def learn_secret(name: str, value: str, is_marked: bool) -> None:
    """Adds an environment variable of another process to those that are redacted."""
    _known.learn(name, value, is_marked)


@contextmanager
def secret_listener(listener: Listener) -> Iterator[None]:
    """Calls `listener` for each variable that is known to hold a secret, and for each that is found
    inside this block."""
    _known.listeners.append(listener)
    try:
        for variable in list(_known.by_variable):
            listener(*variable)
        yield
    finally:
        _known.listeners.remove(listener)


class _Secret(NamedTuple):
    marker: str
    forms: frozenset[str]
    """The value, and the ways in which it may be escaped."""
    context: re.Pattern[str] | None = None
    """If the value is also an ordinary word, it is redacted only as group 1 of this pattern."""

    def spans(self, text: str) -> Iterator[Span]:
        for form in self.forms:
            if not self.context:
                yield from ((start, end, self.marker) for start, end in _occurrences(text, form))
            elif form in text:
                yield from ((*match.span(1), self.marker) for match in self.context.finditer(text))


class _KnownSecrets:
    """Every secret that this process has seen. The environment is read again for each text, since a
    plug-in may set a variable as it loads, or take one out."""

    def __init__(self) -> None:
        self.by_variable: dict[tuple[str, str, bool], list[_Secret]] = {}
        self.listeners: list[Listener] = []
        self._marked: set[str] = set()
        self._examined: set[tuple[str, str]] = set()
        self._last_read: dict[Any, Any] = {}
        self.secrets()

    def secrets(self) -> list[_Secret]:
        # There is no lock, which a fork could inherit held. Learning a secret twice is harmless.
        # Reading `os.environ` decodes every variable, which costs far more than redacting a text.
        undecoded = dict(getattr(os.environ, "_data", os.environ))
        if undecoded != self._last_read:
            variables = {(os.fsdecode(name), os.fsdecode(text)) for name, text in undecoded.items()}
            for name, value in sorted(variables - self._examined):
                self.learn(name, value, name in self._marked)
                self._examined.add((name, value))
            self._last_read = undecoded
        return [secret for found in list(self.by_variable.values()) for secret in found]

    def learn(self, name: str, value: str, is_marked: bool) -> None:
        if is_marked:
            self._marked.add(name)
        if (name, value, is_marked) in self.by_variable:
            return
        if found := list(_secrets_in(name, value.strip(), is_marked)):
            self.by_variable[name, value, is_marked] = found
            for listener in self.listeners:
                listener(name, value, is_marked)


def _secrets_in(name: str, value: str, is_marked: bool) -> Iterator[_Secret]:
    marker, values = f"[{name}]", list[str]()
    is_address = re.match(r"\w+://", value) and not re.search("WEBHOOK|SECRET", name.upper())
    if is_marked or (looks_secret(name) and not is_address and not _is_path(value)):
        # The value may be a list of keys, a header, or the lines of a private key.
        values += [value, *filter(_looks_random, LONG_PART.findall(value))]
    values += [part for key, part in ASSIGNMENT.findall(value) if _is_secret_setting(key, part)]
    for address in re.split(r"[\s,;](?=[\w+]+://)", value):
        for user, password in URL_LOGIN.findall(address):
            if password:
                values += [password, unquote(password)]
                yield _Secret(marker, frozenset([password]), _between(":", password, "@"))
            elif len(user) >= END_CHARACTERS and _looks_random(user):
                values.append(user)
    for each in values:
        if len(each) < MIN_CHARACTERS or each in os.environ or each in marker:
            continue
        is_field = not is_marked and FIELD_SETTING.fullmatch(f"{name}={each}")
        if is_field or WORD_OR_NUMBER.fullmatch(each) or PLACEHOLDER.fullmatch(each):
            yield _Secret(marker, frozenset([each]), _between(LABEL, each, r"(?!\w)"))
        else:
            yield _Secret(marker, frozenset(_escaped(_escaped({each}))))


def _settings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string in a config, with the last part of its key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _settings(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _settings(item, key)


def looks_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).upper()
    if words in ("PWD", "OLDPWD") or SETTING_NAME.search(f"_{words}_"):
        return False
    return bool(SECRET_NAME.search(f"_{words}_"))


def _is_secret_setting(key: str, value: str) -> bool:
    """Whether a setting in a URL's query, a connection string or JSON is a secret."""
    return (looks_secret(key) or key.lower() in ("pwd", "sig")) and not _is_path(value)


def _is_path(value: str) -> bool:
    if re.fullmatch(r"[\w./-]+\.(jsonl?|[ct]sv|parquet|pem|key|txt|toml|ya?ml|p12)", value):
        return True
    # A key in Base64 may start with a slash too.
    is_base64 = re.fullmatch(r"(?=.*[A-Z])(?=.*\d)[A-Za-z0-9+/=]+", value)
    starts_as_path = value.startswith(("/", "./", "../", "~/"))
    return starts_as_path and (not is_base64 or os.path.exists(value))  # noqa: PTH110 (never raises)


def _looks_random(text: str) -> bool:
    return any(map(str.isdigit, text)) and any(map(str.isalpha, text))


def _escaped(texts: set[str]) -> set[str]:
    return texts | {escape(text) for text in texts for escape in ESCAPES}


def _between(before: str, value: str, after: str) -> re.Pattern[str]:
    return re.compile(f"{before}({re.escape(value)}){after}")


def _occurrences(text: str, secret: str) -> Iterator[tuple[int, int]]:
    """The spans of the whole secret, and of any long enough start or end of it."""
    head, tail = secret[:END_CHARACTERS], secret[-END_CHARACTERS:]
    for start in _starts(text, head):
        length = _common_length(secret, text[start : start + len(secret)])
        if length == len(secret) or _looks_random(secret[:length]):
            yield start, start + length
    for end in (start + len(tail) for start in _starts(text, tail)):
        length = _common_length(secret[::-1], text[max(end - len(secret), 0) : end][::-1])
        if _looks_random(secret[-length:]):
            yield end - length, end


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _starts(text: str, part: str) -> Iterator[int]:
    start = -1
    while (start := text.find(part, start + 1)) >= 0:
        yield start


def _redacted(text: str, secrets: Iterable[_Secret]) -> str:
    return _replaced(text, (span for secret in secrets for span in secret.spans(text)))


def _redacted_data(value: Data, secrets: list[_Secret]) -> Data:
    def visit(each: Any) -> Any:
        if isinstance(each, str):
            return _redacted(each, secrets)
        if isinstance(each, dict):
            return {visit(key): visit(item) for key, item in each.items()}
        if isinstance(each, list):
            return list(map(visit, each))
        return tuple(map(visit, each)) if isinstance(each, tuple) else each

    return cast(Data, visit(value))


def _replaced(text: str, spans: Iterable[Span]) -> str:
    """Spans that overlap are replaced as one."""
    kept, replaced_to = list[str](), 0
    for start, end, marker in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= replaced_to:
            kept += [text[replaced_to:start], marker]
        replaced_to = max(replaced_to, end)
    return "".join(kept) + text[replaced_to:] if kept else text


_known = _KnownSecrets()
