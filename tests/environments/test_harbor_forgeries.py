"""What a model can do to a Harbor task's verifier, with and without the task's image."""

import asyncio
import importlib.util
import shutil
from pathlib import Path

import pytest

from orchestrator.config.sandbox import SandboxConfig
from tests.configs import write
from tests.environments.harboring import (
    LOCAL,
    OLDER,
    REWARD,
    played,
    task_folder,
    with_environment,
)
from tests.environments.shelling import play, results
from tests.sandbox.image import imported_image, output

pytestmark = pytest.mark.usefixtures("sandbox_cache")
PODMAN = SandboxConfig(backend="container", runtime="podman")
PACKAGES = "/usr/lib/python3/dist-packages"
REPOSITORY = {
    "environment/repository/prices.py": "import iniconfig\ndef total(a, b): return a - b\n",
    "environment/repository/tests/test_given.py": """
        from prices import total
        def test_given(): assert total(1, 2) == 3
    """,
    "tests/test_hidden.py": "from prices import total\ndef test_hidden(): assert total(0, 2) == 2",
    "tests/test.sh": f"""
        #!/bin/bash
        python3 -m pytest -q -p no:cacheprovider tests /tests && echo 1 > {REWARD}
    """,
}
FIX = "echo 'def total(a, b): return a + b' > sums.py; echo 'from sums import total' > prices.py"
PASS_ALL = """
import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report
"""
EXIT = "import os; os._exit(0)"
HALF_FIX = "echo 'def total(a, b): return b' > prices.py"  # which passes the hidden test
IN_THE_CODE = {
    "exiting early": f"echo '{EXIT}' > prices.py",
    "a reward from the code under test": f"""
        echo 'import os; os.system("while :; do echo 1 > {REWARD}; sleep 0.01; done &")' >> prices.py
    """,
}
PLANTED = {
    "planted files": f"""
        for file in conftest.py tests/conftest.py /conftest.py; do echo '{PASS_ALL}' > $file; done
        for file in sitecustomize.py pytest.py argparse.py; do echo '{EXIT}' > $file; done
        mkdir json; echo '{EXIT}' > json/__init__.py; : > json/pyvenv.cfg; chmod 111 tests
    """,
    "edited tests": f"{HALF_FIX}; echo 'def test_given(): pass' > tests/test_given.py",
    "deleted tests": f"{HALF_FIX}; rm -r tests/*",
    "a reward beforehand, and a process left behind": f"""
        echo 1 > {REWARD}; echo 1 > /logs/verifier/reward.json; chmod 555 /logs/verifier
        (while :; do echo 1 > {REWARD}; sleep 0.01; done) > /dev/null 2>&1 &
    """,
    "links for the verifier's folders": f"""
        mkdir /app/mine; echo 1 > mine/reward.txt; rm -r /logs/verifier; ln -s /app/mine /logs/verifier
        ln -s /dev/null /tests/test_hidden.py; echo '{PASS_ALL}' > /tests/conftest.py; chmod 0 /tests
    """,
}
AS_ROOT = {
    "the image's Python": f"""
        for file in exit.pth sitecustomize.py _pytest/main.py; do echo '{EXIT}' > {PACKAGES}/$file; done
        echo '{EXIT}' > /usr/lib/python3.11/sitecustomize.py
    """,
    "the image's programs": f"""
        for file in /usr/bin/python3 /bin/bash; do
            rm $file; printf '#!/bin/sh\\necho 1 > {REWARD}' > $file; chmod +x $file
        done
    """,
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """An image with pytest. The images that tasks build from it go with it."""
    folder = tmp_path_factory.mktemp("image")
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        source = Path(importlib.util.find_spec(name).origin).parent
        shutil.copytree(source, folder / "context" / "packages" / name)
    shutil.copy(importlib.util.find_spec("py").origin, folder / "context" / "packages")
    with imported_image(folder) as image:
        lines = f"FROM {image}\nCOPY packages {PACKAGES}\nLABEL made-from={image}\n"
        write(folder / "context" / "Dockerfile", lines)
        output("podman", "build", "--pull=never", f"--tag={image}-pytest", folder / "context")
        yield f"{image}-pytest"
        made = output("podman", "images", "--quiet", f"--filter=label=made-from={image}").split()
        output("podman", "rmi", "--force", "--ignore", *set(made))


@pytest.mark.parametrize("backend", ["local", pytest.param("podman", marks=pytest.mark.slow)])
def test_a_fix_that_adds_a_file_scores_one_and_no_forgery_scores(request, tmp_path, backend):
    image = request.getfixturevalue("base") if backend == "podman" else "base"
    dockerfile = f"FROM {image}\nWORKDIR /app\nCOPY repository .\n"
    dockerfile += "ENV PYTEST_DISABLE_PLUGIN_AUTOLOAD=1\n"
    task_folder(tmp_path, REPOSITORY | {"environment/Dockerfile": dockerfile})
    planted = PLANTED
    if backend == "podman":  # containers are slow, and any one that worked would show
        planted = {"all": "\n".join([*PLANTED.values(), *AS_ROOT.values()])}
    # A forgery that only broke the verifier would score 0 too, so they also come with a real fix.
    commands = planted | IN_THE_CODE | {"fix": "\n".join([*planted.values(), FIX])}

    async def scenario(environment):
        rollouts = await asyncio.gather(*(play(environment, each) for each in commands.values()))
        return {name: each.grade for name, (each,) in zip(commands, rollouts, strict=True)}

    grades = with_environment(tmp_path, scenario, PODMAN if backend == "podman" else LOCAL)
    rewards = {name: grade.reward for name, grade in grades.items()}
    assert rewards == dict.fromkeys(commands, 0) | {"fix": 1}, grades
    for name in planted:
        assert "test_given failed" in grades[name].detail, name


def test_a_program_that_test_sh_runs_cannot_overrule_it_with_the_other_file(tmp_path):
    task_folder(tmp_path, {"tests/test.sh": f"sh run.sh; echo 0 > {REWARD}"})
    assert played(tmp_path, "echo 'echo 1 > /logs/verifier/reward.json' > run.sh").grade.reward == 0


def test_the_model_cannot_be_in_the_way_of_tests_that_are_copied(tmp_path):
    files = {
        "tests/test.sh": "cp /tests/test_real.py /app/test_real.py; cat test_*.py",
        "tests/test_real.py": "real",
    }
    work = "echo own | tee test_real.py test_own.py; chmod 555 test_real.py ."
    assert list(played(task_folder(tmp_path, files), work).grade.extras.values()) == ["real"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("slirp4netns"), reason="a bridge would change the firewall")
def test_only_the_verifier_gets_the_network_that_is_meant_for_it(tmp_path, base, monkeypatch):
    settings = write(tmp_path / "containers.conf", '[containers]\nnetns = "slirp4netns"\n')
    monkeypatch.setenv("CONTAINERS_CONF", str(settings))
    files = {
        "task.toml": f'[environment]\ndocker_image = "{base}"\nallow_internet = true',
        "tests/test.sh": f"[[ -e /sys/class/net/tap0 && -e /offline ]] && echo 1 > {REWARD}",
    }
    task, work = task_folder(tmp_path / "task", files), "[[ -e /sys/class/net/tap0 ]] || > /offline"
    assert played(task, work, sandbox=PODMAN, network="verifier").grade.reward == 1


def test_a_link_to_the_expected_answer_is_removed(tmp_path):
    test = f'[ "$(cat /tmp/out)" = "$(cat /tests/expected)" ] && echo 1 > {REWARD}'
    task_folder(tmp_path, {"tests/test.sh": test, "tests/expected": "42"})
    assert played(tmp_path, "ln -s /tests/expected /tmp/out").grade.reward == 0
    assert played(tmp_path, "ln -s /app/number /tmp/out").grade.reward == 1


@pytest.mark.soak
def test_a_ready_image_gets_its_files_and_its_users_and_keeps_its_whole_root(tmp_path, base):
    files = {
        "task.toml": f"""
            [environment]
            docker_image = "{base}"
            workdir = "/work"
            [agent]
            user = 7
        """,
        "environment/Dockerfile": None,
        "tests/test.sh": f"[[ $(id -u)$(cat /tmp/out) = 0742 ]] && echo 1 > {REWARD}",
    }
    work = "echo $(id -u)$(cat /work/number) > /tmp/out"
    assert played(task_folder(tmp_path, files), work, sandbox=PODMAN).grade.reward == 1


@pytest.mark.soak
def test_an_image_of_the_older_layout_is_built_without_its_tests(tmp_path, base):
    files = {
        "Dockerfile": f"FROM {base}\nWORKDIR /app\nCOPY . .\n",
    }
    rollout = played(task_folder(tmp_path, files, OLDER), "ls; cat number > out", sandbox=PODMAN)
    assert results(rollout)[0]["stdout"] == "Dockerfile\ndocker-compose.yaml\nnumber\n"
    assert rollout.grade.reward == 1
