import json
import shutil
import stat

import pytest

from orchestrator.images.files import ImageError, file_content, read_image
from orchestrator.images.messages import pieces_of
from orchestrator.store.results import ResultFiles
from orchestrator.store.run_folder import RunFolder
from tests.reporting.pictures import evaluate_on, picture, seen, train_on
from tests.reporting.synthetic import SyntheticRun

pytestmark = pytest.mark.extras
STEP = "rollouts/train/rl/step-000001.jsonl"


def stored(path):
    return {each.name: each.read_bytes() for each in (path / "images").iterdir()}


def first_message(path):
    return next(ResultFiles(path).training_rollouts("rl", 1))["messages"][0]


def test_an_image_is_stored_once_and_read_back_from_wherever_the_folder_is(tmp_path):
    red, blue = picture("red"), picture("blue", kind="JPEG")
    group = [seen("a", "Is ", red, " like ", blue, "?", later=[red], sample=n) for n in range(2)]
    evaluate_on(train_on(SyntheticRun(tmp_path / "run"), group), group[:1]).end()
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert stored(moved) == {f"{red.sha256}.png": red.source, f"{blue.sha256}.jpg": blue.source}
    saved = json.loads((moved / STEP).read_text().splitlines()[0])
    reference = {"sha256": red.sha256, "media_type": "image/png", "width": 64, "height": 48}
    assert saved["messages"][0]["images"][0] == saved["segments"][0]["images"][0]["image"] == reference  # fmt: skip
    assert pieces_of(message := first_message(moved)) == ["Is ", red, " like ", blue, "?"]
    assert list(map(file_content, message["images"])) == [red.source, blue.source]


def test_a_text_run_saves_no_word_of_images(tmp_path):
    train_on(SyntheticRun(tmp_path), [seen("a", "What is 2 + 2?")]).end()
    assert "image" not in (tmp_path / STEP).read_text()
    assert not (tmp_path / "images").exists()


@pytest.mark.parametrize("references", [[{"sha256": "../run.json"}], [], None, [3, 4]])
def test_a_damaged_reference_names_no_file_and_keeps_its_place(tmp_path, references):
    train_on(SyntheticRun(tmp_path), [seen("a", "Is ", picture("red"), " red?")]).end()
    saved = json.loads((tmp_path / STEP).read_text())
    if references and isinstance(references[0], dict):
        references = [saved["messages"][0]["images"][0] | references[0]]
    saved["messages"][0]["images"] = references
    (tmp_path / STEP).write_text(json.dumps(saved) + "\n")
    _, image, _ = pieces_of(first_message(tmp_path))
    assert image.source.parent == tmp_path / "images"
    with pytest.raises(ImageError, match="cannot read"):
        file_content(image)


def test_a_damaged_copy_is_written_again_and_a_lost_original_costs_no_step(tmp_path, caplog):
    red = picture("red")
    (file := tmp_path / "blue.png").write_bytes(picture("blue").source)
    blue = read_image(file)
    file.unlink()
    run = SyntheticRun(tmp_path / "run")
    (run.path / "images").mkdir()
    (run.path / "images" / f"{red.sha256}.png").write_bytes(b"torn")
    train_on(run, [seen("a", red, blue), seen("a", red, blue)]).end()
    assert stored(run.path) == {f"{red.sha256}.png": red.source}
    assert caplog.text.count("blue.png") == 1
    assert first_message(run.path)["images"] == [red, blue]


def test_a_copy_is_no_more_readable_than_its_file_or_the_rollouts(tmp_path):
    (file := tmp_path / "scan.png").write_bytes(picture("blue").source)
    file.chmod(0o600)
    private, public, in_rows = read_image(file), picture("red"), picture("green")
    run = train_on(SyntheticRun(tmp_path / "run"), [seen("a", private, public)])
    (run.path / "rollouts").chmod(0o700)
    train_on(run, [seen("b", in_rows)]).end()
    modes = [run.folder.results.images.path(each).stat().st_mode for each in (private, public, in_rows)]  # fmt: skip
    assert [bool(mode & stat.S_IROTH) for mode in modes] == [False, True, False]


def test_results_that_are_copied_bring_their_own_images(tmp_path):
    red, green, blue = map(picture, ("red", "green", "blue"))
    run = evaluate_on(SyntheticRun(tmp_path / "run"), [seen("a", red)])
    train_on(train_on(run, [seen("b", green)]), [seen("c", blue)]).end()
    fork, trial = (ResultFiles(tmp_path / name) for name in ("fork", "trial"))
    fork.copy_start(run.folder.results, 1)
    trial.copy_stage(run.folder.results, "rl", [])
    shutil.rmtree(run.path)
    assert {*stored(tmp_path / "fork").values()} == {red.source, green.source}
    assert {*stored(tmp_path / "trial").values()} == {green.source, blue.source}


def test_a_users_own_folder_of_images_is_neither_refused_nor_deleted(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "cat.png").write_bytes(b"mine")
    folder = RunFolder.claim("run", tmp_path)
    folder.results.images.add([picture("red")])
    folder.discard()
    assert stored(tmp_path) == {"cat.png": b"mine"}
