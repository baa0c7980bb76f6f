"""Runs `rlrun probe --json`, and reads its result."""

import json

from orchestrator.probe.target import as_overrides
from tests.configs import flags
from tests.project import rlrun

EXIT_CODES = {"go": 0, "stop": 3}


class Probe(dict):
    def finding(self, kind):
        (found,) = [each for each in self["findings"] if each["kind"] == kind]
        return found

    @property
    def kinds(self):
        return {each["kind"] for each in self["findings"]}

    @property
    def faults(self):
        return {each["kind"] for each in self["findings"] if each["stops"]}

    @property
    def samples(self):
        return [each for stage in self["stages"] for each in stage.get("environments", ())]

    @property
    def pasted(self):
        return as_overrides(self["suggested"])


def probe(config, *overrides, options=()):
    result = rlrun("probe", config, "--json", *options, *flags(overrides))
    assert result.exit_code in EXIT_CODES.values(), result.output
    found = Probe(json.loads(result.stdout))
    assert result.exit_code == EXIT_CODES[found["verdict"]]
    return found
