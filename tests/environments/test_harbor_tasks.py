"""Reading folders of Harbor tasks, and what `validate` says of them."""

import json
import shutil

import pytest

from orchestrator.environments.harbor.folders import find_tasks
from orchestrator.environments.harbor.rewards import REWARD_JSON, REWARD_TEXT, read_reward
from orchestrator.environments.harbor.tasks import read_task
from orchestrator.environments.harbor.without_image import layout_of
from orchestrator.sandbox.dockerfile import parse_dockerfile
from tests.configs import faults, flags, model_folder, write
from tests.environments.harboring import task_folder
from tests.project import rlrun

CONTAINER = "sandbox.backend=container"
COMPOSE, DOCKERFILE = "environment/docker-compose.yaml", "environment/Dockerfile"


@pytest.fixture
def config(tmp_path):
    for number in range(4):
        task_folder(tmp_path / "tasks" / f"task-{number}", {"environment/number": f"{number}\n"})
    text = f'[model]\nbase = "{model_folder(tmp_path / "model")}"\n[training]\nsteps = 1\n'
    return write(tmp_path / "config.toml", text, '[environment]\nkind = "harbor"\ntrain = "tasks"')


def said(config, *overrides, severity="error"):
    return [each["message"] for each in faults(config, *overrides) if each["severity"] == severity]


def test_a_folder_of_tasks_is_valid_on_both_backends_and_is_split(config):
    assert said(config) == said(config, CONTAINER) == []
    (warning,) = said(config, "environment.held_out=3", severity="warning")
    assert "`harbor` has 2 to evaluate on" in warning


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"task.toml": "[environment]\ngpus = 1"}, "it needs a GPU"),
        ({"task.toml": '[environment]\nos = "Windows"'}, "it needs Windows"),
        ({"task.toml": '[[environment.mcp_servers]]\nname = "a"'}, "MCP servers"),
        ({"task.toml": '[[steps]]\nname = "a"', "instruction.md": None}, "several steps"),
        ({"task.toml": '[environment.healthcheck]\ncommand = "x"'}, "waits for a server"),
        ({"task.toml": 'artifacts = [{source = "/a", service = "db"}]'}, "the service `db`"),
        ({"task.toml": '[agent]\ntimeout_sec = "soon"'}, "task.toml, `agent.timeout_sec`"),
        ({"task.toml": '[environment]\nmemory = "lots"'}, "`memory` must be a size"),
        ({"task.toml": "[agent\n"}, "(at line 1, column 7)"),
        ({"task.toml": '[verifier.env]\nKEY = "${SECRET}"'}, "variable SECRET; `pass_env`"),
        ({"task.toml": None}, "it has no task.toml"),
        ({"tests/test.sh": None}, "it has no tests/test.sh"),
        ({"tests/test.sh": "#!/bin/bash\r\ntrue\r\n"}, "tests/test.sh has Windows line endings"),
        ({"instruction.md": "<!-- a canary -->\n\n"}, "its instruction is empty"),
        ({DOCKERFILE: ""}, "its Dockerfile has no FROM"),
        ({DOCKERFILE: None}, "it has no environment/Dockerfile"),
        ({DOCKERFILE: 'FROM a\nENTRYPOINT ["/start"]'}, "starts a program at line 2"),
        ({COMPOSE: "services: {main: {}, db: {}}"}, "services beside the task's own (main, db)"),
        ({COMPOSE: "services: {main: {privileged: true}}"}, "sets `privileged`"),
        ({COMPOSE: "services: {main: {volumes: ['/:/host']}}"}, "sets `volumes`"),
        ({COMPOSE: "services: {main: {build: ../tests}}"}, "which is outside"),
        ({COMPOSE: "- a"}, "does not have the form of a Compose file"),
    ],
)
def test_a_task_that_cannot_run_is_named_and_can_be_left_out(config, files, reason):
    task_folder(config.parent / "tasks" / "odd", files)
    errors = said(config, CONTAINER)
    (problem,) = (each for each in errors if each.startswith("the task `odd` cannot run: "))
    assert reason in problem
    assert [each for each in errors if each != problem] == [
        'to go on without the 1 task that cannot run, set exclude = ["odd"]'
    ]
    without = (CONTAINER, 'environment.exclude=["odd"]')
    result = rlrun("validate", config, *flags(without))
    assert result.exit_code == 0
    assert "leaves out 1 of 5 tasks of `train`" in result.output


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("# why\nrun pip install \\\n  # more\n  numpy", "line 3, `RUN pip install numpy`"),
        ("COPY --from=build /a /app/", "(it uses --from)"),
        ("FROM other", "(it has several stages)"),
        ("COPY number /usr/local/bin/", "/usr/local/bin is the system's"),
        ("ADD https://example.invalid/a /app/", "(it downloads)"),
        ("USER agent", "line 2, `USER agent`"),
        ("COPY ../solution/solve.sh /app/", "which is not there"),
    ],
)
def test_local_refuses_a_dockerfile_that_does_more_than_copy(config, lines, reason):
    task_folder(config.parent / "tasks" / "odd", {DOCKERFILE: f"FROM base\n{lines}\n"})
    assert any(reason in each for each in said(config))
    assert said(config, CONTAINER) == []


def test_a_link_cannot_bring_in_a_file_from_outside_the_task(config):
    secret = write(config.parent / "secret", "hidden")
    for number, name in enumerate(["tests/data", "instruction.md", "environment/number"]):
        (link := config.parent / "tasks" / f"task-{number}" / name).unlink(missing_ok=True)
        link.symlink_to(secret)
    errors = "\n".join(said(config))
    assert "`task-0` cannot run: tests/data leads out of the task's folder" in errors
    assert "`task-1` cannot run: instruction.md leads out of the task's folder" in errors
    assert "`task-2` cannot run: its Dockerfile copies number, a link to" in errors


def test_mistakes_in_the_config_are_named(config):
    assert "there is no folder" in said(config, "environment.train=./taks")[0]
    assert (
        "no task.toml or task.yaml in" in said(config, f"environment.eval={config.parent}/model")[0]
    )
    assert "needs images" in said(config, "environment.network=verifier")[0]
    warnings = said(config, 'environment.exclude=["task_1"]', severity="warning")
    assert any(each.startswith("no task matches `task_1`") for each in warnings)


def test_a_copy_of_a_training_task_is_found_under_another_name(config):
    tasks, held_out = config.parent / "tasks", config.parent / "held-out"
    shutil.copytree(tasks / "task-2", held_out / "copy")
    task_folder(held_out / "task-1")  # the name and instruction of another, with other files
    listed = f'environment.eval=["{held_out}/copy", "{held_out}/task-1"]'
    (warning,) = (each for each in said(config, listed, severity="warning") if "trained" in each)
    assert "1 of 2 evaluation prompts is also trained on" in warning
    assert "held-out/copy is tasks/task-2" in warning


def test_older_keys_and_canary_lines_are_read_as_harbor_reads_them(tmp_path):
    files = {
        "task.toml": '\ufeff[environment]\nmemory = "2G"\nstorage = "512m"\nallow_internet = false',
        "instruction.md": "<!-- CANARY 1 -->\r\n# harbor-canary\r\n\r\n# Do it\r\n# canary\r\n",
    }
    task = read_task("a", task_folder(tmp_path, files))
    settings = task.image.settings
    assert (settings.memory_mb, settings.storage_mb) == (2048, 512)
    assert (settings.network_mode, task.instruction) == ("no-network", "# Do it\n# canary\n")


def test_tasks_are_found_in_nested_folders_and_keep_their_rows_when_moved(tmp_path):
    task_folder(tmp_path / "a" / "group" / "one", {"task.toml": "[metadata]\nmade = 2025-01-02"})
    rows = find_tasks([str(tmp_path / "a")], []).rows("")
    assert json.loads(rows.texts[0])["id"] == "group/one"
    write(tmp_path / "a" / "group" / "one" / "tests" / "__pycache__" / "a.pyc", "")
    assert (
        find_tasks([str((tmp_path / "a").rename(tmp_path / "b"))], []).rows("").texts == rows.texts
    )


def test_a_dockerfile_is_followed_as_docker_follows_it(tmp_path):
    dockerfile = """
        ARG NAME=srv
        FROM --platform=linux/amd64 base AS only
        ARG NAME
        env A="two words" B='$A' \\
            C=${MISSING:-/opt/tool}
        ENV PATH=$C/bin:$PATH
        ENV D several "quoted" words
        WORKDIR /$NAME
        WORKDIR work
        COPY ["a b.txt", "*.py", "./"]
        COPY --chown=1:1 --chmod=700 number run
        COPY data /data/in
        COPY number /data
        COPY <<END note
        ENTRYPOINT $NAME
        END
        CMD ["bash"]
    """
    names = ["a b.txt", "x.py", "data/kept.log", "data/deep/gone.log", "data/deep/y.py"]
    files = {f"environment/{name}": "" for name in names}
    files |= {DOCKERFILE: dockerfile, "environment/.dockerignore": "**/*.log\n!data/kept.log"}
    layout = layout_of(read_task("a", task_folder(tmp_path, files)).image, tmp_path)
    assert layout.workdir == "/srv/work"
    assert layout.variables.pop("PATH").startswith("/opt/tool/bin:/usr/local/sbin:")
    assert layout.variables == {
        "A": "two words", "B": "$A", "C": "/opt/tool", "D": "several quoted words",
    }  # fmt: skip
    assert set(layout.files) == {
        *("/srv/work/a b.txt", "/srv/work/x.py", "/srv/work/run", "/srv/work/note"),
        *("/data/in/kept.log", "/data/in/deep", "/data/in/deep/y.py", "/data/number"),
    }
    assert layout.files["/srv/work/run"].mode == 0o700
    assert layout.files["/srv/work/note"].source == b"ENTRYPOINT srv\n"


def test_a_shift_in_quotes_starts_no_heredoc_and_the_escape_can_change():
    text = '# escape=`\nRUN echo "1 <<X" `\n  more\nUSER a\\\nCMD b'
    assert [each.keyword for each in parse_dockerfile(text)] == ["RUN", "USER", "CMD"]


@pytest.mark.parametrize(
    ("files", "reward"),
    [
        ({REWARD_TEXT: b" 0.25\n"}, 0.25),
        ({REWARD_TEXT: b"1", REWARD_JSON: b"0.5"}, 0.5),
        ({REWARD_JSON: b'{"accuracy": 0.75}'}, 0.75),
        ({REWARD_JSON: b'{"speed": 1, "reward": 0.25}'}, 0.25),
        ({REWARD_JSON: b'{"speed": 1, "style": 0}'}, 0.5),
    ],
)
def test_the_reward_is_read_from_either_file(files, reward):
    assert read_reward(files)[0] == reward


@pytest.mark.parametrize(
    "text", [b"", b"nan", b"1e999", b"{}", b'{"reward": "1"}', b"[1]", b"\xff"]
)
@pytest.mark.parametrize("path", [REWARD_JSON, REWARD_TEXT])
def test_anything_but_finite_numbers_is_no_reward(path, text):
    with pytest.raises(ValueError, match="and not a finite number"):
        read_reward({path: text})
