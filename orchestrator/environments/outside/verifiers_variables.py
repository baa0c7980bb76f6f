"""The environment variables that a `verifiers` package gets."""

import os
import site

from orchestrator.config.environments.verifiers import VerifiersConfig
from orchestrator.environments.outside.verifiers_worker.package import NOWHERE
from orchestrator.errors import InputError

INHERITED = (
    *("PATH", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "OMP_NUM_THREADS"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NLTK_DATA"),
    *("HF_HOME", "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"),
)


def worker_variables(config: VerifiersConfig) -> dict[str, str]:
    """Keys stay behind, and verifiers' and OpenAI's default endpoints lead nowhere."""
    for name in config.pass_env:
        if name not in os.environ:
            raise InputError(f"`pass_env`: the variable {name} is not set; export it")
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    direct = ",".join(filter(None, ["127.0.0.1,localhost", os.environ.get("NO_PROXY")]))
    variables = {name: os.environ[name] for name in INHERITED if name in os.environ} | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders)),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONHASHSEED": "0",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PRIME_INFERENCE_URL": NOWHERE,
        "PRIME_API_BASE_URL": NOWHERE,
        "OPENAI_BASE_URL": NOWHERE,
        "NO_PROXY": direct,
        "no_proxy": direct,
    }
    return variables | {name: os.environ[name] for name in config.pass_env}
