"""The pages of a run that a tiny model really makes."""

import pytest

from tests.ui.folders import Reader, serving, words

# The reward function looks at the page, so that it is seen at known moments of the run.
LOOK = """
from http.client import HTTPConnection
connection = HTTPConnection({address!r})
connection.request("GET", "/run/run-1")
with open({file!r}, "a") as pages:
    pages.write(connection.getresponse().read().decode() + "\\0")
return sum(map(ord, completion)) % 7 / 6
"""


@pytest.mark.extras
def test_a_launch_is_watched_and_then_read(project):
    seen = project.folder / "pages"
    with serving(project.folder) as address:
        project.reward(LOOK.format(file=str(seen), address=address.removeprefix("http://")))
        run = project.run("evaluation.instances=2", "rollout.prompts_per_step=1")
    pages = [words(page) for page in seen.read_text().split("\0")]
    assert any("running" in page and "Step 1 of 2 in rl" in page for page in pages)
    assert [page for page in pages if "cannot be shown" in page] == []

    read, first = Reader(run.path), run.rollouts("train")[0]
    assert f"{run.summary['improvement']['delta']:+.3f} 95% interval" in read("/")
    shown = read(f"/task/?id={first['task_id']}")
    assert f"user {first['messages'][0]['content']} {first['grade']['reward']:.3f}" in shown
