"""Rules for the sandbox."""

from collections.abc import Iterator

from orchestrator.config.environments.shell import ShellConfig
from orchestrator.config.issues import Issue
from orchestrator.config.run import Config
from orchestrator.config.sandbox import IMAGE_KEYS, NEEDS_IMAGES, SandboxConfig
from orchestrator.wording import either

BACKEND = "sandbox.backend"
TAKEN_BY = {
    "preload": ("local",),
    "image": ("container",),
    "runtime": ("container",),
    "urls": ("collimate",),
    "gateway": ("collimate",),
    "template": ("collimate",),
    "api_key_env": ("collimate",),
    "python": ("container", "collimate"),
}
NEEDED_BY = {"container": ("image",), "collimate": ("urls", "template")}


def _keys_suit_the_backend(config: Config) -> Iterator[Issue]:
    sandbox = config.sandbox
    for key, backends in TAKEN_BY.items():
        is_set = getattr(sandbox, key) != SandboxConfig.model_fields[key].default
        if is_set and sandbox.backend not in backends:
            message = f"can't be honoured unless {BACKEND} is {either(backends)}; remove it"
            yield Issue(f"sandbox.{key}", message, related=(BACKEND,))
    for key in NEEDED_BY.get(sandbox.backend, ()):
        if not getattr(sandbox, key):
            message = f"is required by the `{sandbox.backend}` back end; set it"
            yield Issue(f"sandbox.{key}", message, related=(BACKEND,))


def _images_suit_the_backend(config: Config) -> Iterator[Issue]:
    for number, environment in enumerate(config.environment):
        if isinstance(environment, ShellConfig) and config.sandbox.backend not in IMAGE_KEYS:
            for key in ("image", "verifier_image"):
                if getattr(environment, key):
                    yield Issue(f"environment.{number}.{key}", NEEDS_IMAGES, related=(BACKEND,))


def _code_is_isolated(config: Config) -> Iterator[Issue]:
    if config.sandbox.backend == "subprocess":
        message = (
            "`subprocess` does not isolate, so the model's code can read and change your files; "
            "use `local` or `container` if you can"
        )
        yield Issue(BACKEND, message, "warning")


RULES = (_keys_suit_the_backend, _images_suit_the_backend, _code_is_isolated)
