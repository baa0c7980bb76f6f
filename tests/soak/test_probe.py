"""The probe says `go` on every shipped config that runs on a CPU. It prints each one's cost."""

import time
import tomllib

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from orchestrator.bundled import CONFIGS
from tests.probe.probing import probe

pytestmark = pytest.mark.soak

SHIPPED = sorted([*CONFIGS.glob("*.toml"), *CONFIGS.glob("*/config.toml")])
FOR_CPU = {
    path.parent.name if path.name == "config.toml" else path.stem: path
    for path in SHIPPED
    if not tomllib.loads(path.read_text()).get("compute", {}).get("gpu_count")
}


@pytest.mark.parametrize("name", FOR_CPU)
def test_a_shipped_config_gets_go(name):
    base = tomllib.loads(FOR_CPU[name].read_text())["model"]["base"]
    try:
        hf_hub_download(base, "config.json")
    except LocalEntryNotFoundError:
        pytest.skip(f"{base} cannot be downloaded")
    started = time.process_time()
    found = probe(FOR_CPU[name])
    print(
        f"\n{name}: {found['verdict']} in {found['seconds']:.0f} s "
        f"({time.process_time() - started:.0f} s of CPU), with {found['rollouts']} rollouts of the "
        f"run's {found['planned_rollouts']}; found {sorted(found.kinds)}"
    )
    for each in found.samples:
        print({key: each[key] for key in ("groups", "signal_rate", "truncated_rate", "with_room")})
    print([stage.get("trial") for stage in found["stages"]])
    assert found["verdict"] == "go", found["findings"]
    assert not found.kinds & {"gameable_reward", "rate_too_high", "rate_too_low"}, found["findings"]
