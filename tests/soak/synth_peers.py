"""The servers of synth-ai 0.2.17, on loopback and offline."""

from tests.project import write_lines
from tests.soak.peers import peer_python, peer_server

KEY = "sk_env_quartz0badger1willow2"
# What its servers import, which is far less than it declares.
NEEDS = """fastapi uvicorn httpx aiohttp datasets crafter sqlalchemy aiosqlite libsql greenlet openai
anthropic langfuse<3 groq together google-genai google-api-core diskcache python-dotenv networkx"""
VARIABLES = {
    "ENVIRONMENT_API_KEY": KEY,
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TASKAPP_TRACING_ENABLED": "0",
    "OTEL_SDK_DISABLED": "true",
    "MATH_DATASET_LOCAL_DIR": "math",
    "MATH_MODAL_DATASET_DIR": "cache",
}
HOSTED = """
import os, pathlib, uvicorn
os.environ["VLLM_BASE_URL"] = "http://127.0.0.1:{port}"
from examples.warming_up_to_rl.task_app.synth_envs_hosted import hosted_app, storage
storage.storage.base_path = pathlib.Path("state")
uvicorn.run(hosted_app.create_app(), host="127.0.0.1", port={port})
"""


def _python():
    exact = ["install", "--no-deps", "synth-ai==0.2.17"]
    return peer_python("synth", ["install", *NEEDS.split()], exact)


def math_app(folder):
    (folder / "math").mkdir()
    for split, numbers in (("train", range(1, 5)), ("test", range(5, 9))):
        sums = [(a, b) for a in numbers for b in range(1, 5)]
        rows = [{"problem": f"What is {a} + {b}?", "solution": str(a + b)} for a, b in sums]
        write_lines(folder / f"math/{split}.jsonl", rows)
    app = ["-m", "examples.task_apps.math.math_task_app", "--host", "127.0.0.1", "--port", "{port}"]
    return peer_server([_python(), *app], folder, VARIABLES)


def hosted_service(folder):
    return peer_server([_python(), "-c", HOSTED], folder, VARIABLES)


def hosted_script(name):
    """The interpreter for one of the hosted service's smoke scripts, and its source."""
    python, folder = _python(), "examples/warming_up_to_rl/task_app/synth_envs_hosted"
    return python, next(python.parents[1].glob(f"lib/*/site-packages/{folder}/{name}")).read_text()
