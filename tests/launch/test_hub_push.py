"""An export is pushed with the real client, to a stand-in for the hub."""

import json
import threading

import pytest
from huggingface_hub import close_session, constants, get_session
from huggingface_hub.utils import validate_repo_id

from orchestrator.stages import hub_push
from orchestrator.sweeps.preparation import prepare_sweep
from tests.fake_hub import READER, WRITER, FakeHub, Repository
from tests.launch.slurm.test_jobs import submit, work
from tests.probe.probing import probe
from tests.project import rlrun

REPO = "ann/letters"
TRAIN = "stages=[{kind='rl'}, {kind='export', push_to_hub='ann/letters'}]", "training.steps=1"
EXPORT = "stages=[{kind='export'}]"
PUSH = f"stages.0.push_to_hub={REPO}"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path_factory):
    """The token is in the file that `hf auth login` writes. No request can go anywhere else."""

    def stay_here(request):
        assert str(request.url).startswith(f"{hub.url}/")

    hub, token = FakeHub(), tmp_path_factory.mktemp("hub") / "token"
    token.write_text(WRITER)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    settings = {
        "ENDPOINT": hub.url,
        "HF_TOKEN_PATH": str(token),
        "HF_STORED_TOKENS_PATH": str(token.with_name("stored")),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    close_session()
    get_session().event_hooks["request"].append(stay_here)
    yield hub
    close_session()
    hub.shutdown()
    hub.server_close()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_failed_push_loses_nothing_and_a_resume_repeats_only_that(project, hub, monkeypatch):
    hub.refusing["/blobs/"] = 400, f"No room for {WRITER}"
    run = project.run(*TRAIN, "model.lora.rank=2", expect=1)
    assert "the hub answers 400 (No room for [key])" in run.result.stderr
    assert (run.summary["status"], len(run.summary["evaluations"])) == ("failed", 2)
    assert hub.repositories == {REPO: Repository(private=True)}

    hub.refusing.clear()
    export = run.path / "exports/export"
    own = contents(export)
    (export / "notes.txt").write_text("mine")
    with monkeypatch.context() as patch:
        patch.delattr("orchestrator.launch.local.run_jobs_locally")
        run.resume()
        assert "already finished" in run.resume().stderr
    assert hub.repositories == {REPO: Repository(True, own, commits=1)}
    assert run.summary["status"] == "succeeded"
    assert run.record["exports"]["export"]["commit"].startswith(f"{hub.url}/{REPO}/commit/")
    assert {"model.safetensors", "config.json", "tokenizer.json", "README.md"} <= own.keys()
    assert not any(bytes(project.folder.parent) in each for each in own.values())
    saved = (file.read_bytes() for file in run.path.rglob("*") if file.is_file())
    assert not any(WRITER.encode() in each for each in saved)

    run.resume("--set", "training.steps=2")
    newer = contents(export)
    assert (newer.pop("notes.txt"), newer != own) == (b"mine", True)
    assert hub.repositories == {REPO: Repository(True, newer, commits=2)}


def test_an_earlier_model_goes_and_other_files_stay(project, hub):
    stale = (
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
    )
    stale += ("adapter_config.json", "adapter_model.safetensors", "tokenizer.model", "config.json")
    stale += ("model.safetensors-00001-of-00002.safetensors", "consolidated.safetensors")
    own = ("value_head.safetensors", "model-best.safetensors", "pytorch_model_backup.bin")
    kept = dict.fromkeys((".gitattributes", "LICENSE", "old/model.safetensors", *own), b"kept")
    hub.repositories[REPO] = Repository(False, dict.fromkeys(stale, b"old") | kept)
    run = project.run(EXPORT, PUSH, "stages.0.private=false")
    pushed = contents(run.path / "exports/export")
    assert hub.repositories == {REPO: Repository(False, kept | pushed, commits=1)}
    assert f"{REPO} keeps its value_head.safetensors" in run.result.stderr


@pytest.mark.parametrize("key", ["evaluation.gate", "stages.0.evaluation.gate"])
def test_a_run_that_misses_a_gate_is_pushed_only_once_that_is_changed(project, hub, key):
    run = project.run(*TRAIN, f"{key}.min_reward=2", expect=3)
    for result in (run.result, run.resume(expect=3)):
        assert f"nothing is pushed to {REPO}, since the run missed a gate" in result.stderr
    assert hub.repositories == {REPO: Repository(private=True)}
    change = f"{key}=" if key == "evaluation.gate" else f"{key}.min_reward=0"
    run.resume("--force", "--set", change)
    assert hub.repositories[REPO].files == contents(run.path / "exports/export")


@pytest.mark.parametrize(
    ("token", "is_private", "words"),
    [
        (WRITER, False, "it is public, and the push is to be private"),
        (READER, True, "403 (Forbidden); check that the token may write there"),
        (READER, None, "rights to create a model"),
        ("hf_Revoked0123456789", True, "401 (Invalid credentials in Authorization header)"),
        ("", True, "there is no token"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_training(
    project, hub, monkeypatch, token, is_private, words
):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(project.folder / "none"))
    hub.repositories |= {} if is_private is None else {REPO: Repository(is_private)}
    run = project.run(*TRAIN, expect=2)
    assert f"stages.1.push_to_hub: cannot push to {REPO}" in run.result.stderr
    assert words in run.result.stderr
    assert not run.path.exists()


def test_a_repository_that_became_public_during_the_run_gets_nothing(project, hub, slurm):
    run = submit(project, EXPORT, PUSH)
    hub.repositories[REPO].private = False
    assert "it is public" in work(slurm, run.path, "1").stderr
    assert hub.repositories == {REPO: Repository(private=False)}


@pytest.mark.parametrize("is_from_earlier_version", [False, True])
def test_a_finished_run_is_pushed_afterwards(project, hub, monkeypatch, is_from_earlier_version):
    run = project.run(EXPORT)
    card = run.path / "exports/export/README.md"
    card.write_text("My own card")
    if is_from_earlier_version:
        record = {key: value for key, value in run.record.items() if key != "exports"}
        (run.path / "run.json").write_text(json.dumps(record))
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "unset HF_HUB_OFFLINE" in run.resume("--set", PUSH, expect=2).stderr
    assert (run.summary["status"], hub.paths) == ("succeeded", [])
    run.resume("--set", PUSH)
    assert hub.repositories[REPO].files == contents(card.parent)
    assert (card.read_text() == "My own card") != is_from_earlier_version


@pytest.mark.parametrize("node_has_network", [True, False])
def test_under_slurm_the_last_job_pushes_or_else_the_login_node(
    project, hub, slurm, monkeypatch, node_has_network
):
    refused = submit(project, EXPORT, "stages.0.push_to_hub=bob/letters", expect=2)
    assert ("rights to create" in refused.result.stderr, slurm.jobs) == (True, {})
    run, over = submit(project, EXPORT, PUSH), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        if not node_has_network:
            patch.setattr(hub, "answer", lambda *_: over.wait() and (404, ""))
            patch.setattr(hub_push, "CHECK_TIMEOUT_S", 0.05)
        result = work(slurm, run.path, "1")
        over.set()
    if not node_has_network:
        assert "A resume on the login node only tries the push again" in result.stderr
        run.resume()
    assert (run.summary["status"], len(slurm.jobs)) == ("succeeded", 1)
    assert hub.repositories[REPO].files == contents(run.path / "exports/export")


def test_a_fork_replaces_the_first_runs_model_only_if_it_names_that_repository(project, hub):
    run = project.run(*TRAIN)
    fork = "fork", run.path, "--step", 0, "--set", "training.learning_rate=0.1", "--run-dir"
    result = rlrun(*fork, project.folder / "faster")
    (own,) = hub.repositories.keys() - {REPO}
    assert own.startswith(f"{REPO}-faster-")
    assert own in result.stderr
    assert hub.repositories == {
        REPO: Repository(True, contents(run.path / "exports/export"), commits=1),
        own: Repository(True, contents(project.folder / "faster/exports/export"), commits=1),
    }
    rlrun(*fork, project.folder / "again", "--set", f"stages.1.push_to_hub={REPO}")
    assert {name: each.commits for name, each in hub.repositories.items()} == {REPO: 2, own: 1}


def test_each_trial_of_a_sweep_has_its_own_repository(project):
    config = project.folder / "sweep.toml"
    values = ["-1", "1", "1-", "é", "a" * 200, "a" * 201]
    config.write_text(f'extends = "config.toml"\n[sweep]\nseeds = [0, 1]\ngrid."tags.x" = {values}')
    planned = prepare_sweep(config, TRAIN, "launch").planned.values()
    repositories = {push.repo for each in planned for push in hub_push.planned_pushes(*each)}
    assert len(repositories) == 12
    for name in repositories:
        validate_repo_id(name)
        assert name.startswith(f"{REPO}-x-")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["stages.0.push_to_hub=letters"], "owner/name"),
        (["stages.0.push_to_hub=https://example.test/ann/letters"], "owner/name"),
        (["stages.0.push_to_hub=ann/a--b"], "owner/name"),
        ([PUSH, "model.base=Ann/Letters"], "the run's own base model"),
        (["stages.0.private=false"], "has no effect without `push_to_hub`"),
    ],
)
def test_validate_names_a_mistake_without_asking_the_hub(project, hub, overrides, words):
    flags = [f"--set={each}" for each in (EXPORT, *overrides)]
    result = rlrun("validate", project.config, "--strict", *flags)
    assert (result.exit_code, words in result.output, hub.paths) == (2, True, [])


def test_a_probe_does_not_touch_the_hub(project, hub):
    probe(project.config, *TRAIN)
    assert (hub.repositories, hub.paths) == ({}, [])
