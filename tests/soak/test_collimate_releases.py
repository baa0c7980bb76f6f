"""The comparisons with Collimate's client, for its oldest and its newest supported release."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.soak.peers import peer_source

pytestmark = pytest.mark.soak
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("release", "has_skips"), [("0.3.0", True), ("0.8.0", False)])
def test_its_client_agrees(release, has_skips):
    path = os.pathsep.join(map(str, [peer_source("collimate-rl", release), ROOT]))
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-m",
            "slow",
            "tests/integrations/collimate/test_peer.py",
        ],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-3000:]
    assert ("skipped" in done.stdout) == has_skips
