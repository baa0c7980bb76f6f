"""The environment variables of Ray's processes, and those that the driver forwards to other
nodes."""

import ipaddress
import os
import site
import sys
from contextlib import suppress
from pathlib import Path

SWEEP_VARIABLE = "RLRUN_SWEEP"
"""Names the sweep, in each of its trials."""
FORWARDED = (
    "HF_", "HUGGINGFACE_", "TRANSFORMERS_", "TOKENIZERS_", "NCCL_", "GLOO_", "TORCH", "PYTORCH_",
    "CUBLAS_", "TRITON_", "VLLM_", "RLRUN_", "PYTHON", "XDG_CACHE_HOME", "SSL_CERT_",
    "REQUESTS_CA_BUNDLE", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "PIP_",
)  # fmt: skip
NEVER_FORWARDED = ("VLLM_HOST_IP",)
NODE_SPECIFIC = ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "GLOO_SOCKET_IFNAME")
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Despite its name it applies on Linux too. Otherwise Ray finds its address by the route to 8.8.8.8.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def forwarded_env() -> dict[str, str]:
    """The API keys of judges and sandboxes are not forwarded, since only the driver uses them."""
    names = (name for name in os.environ if name.upper().startswith(FORWARDED))
    return {
        name: os.environ[name] for name in names if name not in NEVER_FORWARDED
    } | python_path_env()


def apply_forwarded_env(variables: dict[str, str]) -> None:
    """Runs on a node. It also extends `PATH`, where vLLM looks for the programs installed with
    it."""
    own = {name: os.environ[name] for name in NODE_SPECIFIC if name in os.environ}
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    os.environ.update(variables | own | {"PATH": path})


def python_path_env() -> dict[str, str]:
    """`PYTHONPATH` with absolute paths, for a process in another working folder."""
    if not (folders := os.environ.get("PYTHONPATH")):
        return {}
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders.split(os.pathsep)))}


def env_for_joining(address: str) -> dict[str, str]:
    host = address.rpartition(":")[0].strip("[]")
    is_loopback = host == "localhost"
    with suppress(ValueError):
        is_loopback = ipaddress.ip_address(host).is_loopback
    return QUIET | (ON_LOOPBACK if is_loopback else {})


def env_for_starting(home: Path) -> dict[str, str]:
    """The variables for a cluster on loopback that contacts nothing else. `home` is an empty
    folder.

    Even without usage statistics and a dashboard, a head node reports that they are off. It also
    asks the clouds' metadata servers where it runs, unless its home has the cluster launcher's
    file.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return (
        QUIET
        | ON_LOOPBACK
        | {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_enable_worker_prestart": "0",  # it starts a worker per core, and one is enough
            "RAY_prestart_worker_first_driver": "0",
            "RAY_memory_monitor_refresh_ms": "0",  # it would kill the actor for others' memory use
        }
    )
