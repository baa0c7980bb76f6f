"""Images in rows: the cells that hold them, where messages show them, and what identifies them."""

import base64
import csv
import json
import pickle
import re
import shutil
import sys
import tracemalloc
from io import BytesIO
from random import Random

import pytest

from orchestrator.config.run import Config
from orchestrator.config.section import ImageColumns
from orchestrator.data.computed import open_rows
from orchestrator.data.fingerprints import ColumnFingerprinter, Fingerprints
from orchestrator.data.image_record import ImageRecord
from orchestrator.data.messages import MessageError, read_content, read_messages
from orchestrator.data.overlap import OverlapIndex
from orchestrator.data.preferences import read_pair
from orchestrator.data.row_dataset import RowDataset
from orchestrator.data.run_images import RunImages
from orchestrator.data.sft import sft_messages
from orchestrator.environments.dataset import DatasetConfig
from orchestrator.environments.evaluation_sets import environment_of_set
from orchestrator.errors import InputError
from orchestrator.images.files import file_content, pixels, read_image
from orchestrator.images.messages import pieces_of
from orchestrator.records import Task
from orchestrator.validation.data import read_run_data
from orchestrator.validation.image_rules import image_rules
from orchestrator.validation.row_issues import missing_file_issue

PIL = pytest.importorskip("PIL.Image")

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255), "lime": (0, 255, 0)}
NAMES = {value: name for name, value in COLOURS.items()}
PLACE = {"type": "image"}
REPLY = {"role": "assistant", "content": "A."}


def png(colour):
    PIL.new("RGB", (4, 3), colour).save(buffer := BytesIO(), "PNG")
    return buffer.getvalue()


def encoded(colour):
    return base64.b64encode(png(colour)).decode()


def url(colour):
    return f"data:image/png;base64,{encoded(colour)}"


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def shown(messages):
    """Each message's text, with the colour of each image in its place."""

    def word(piece):
        return piece if isinstance(piece, str) else f"[{NAMES[pixels(piece).getpixel((0, 0))]}]"

    return ["".join(map(word, pieces_of(each))) for each in messages]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my pics").mkdir()
    for colour in COLOURS:
        for place in (tmp_path, tmp_path / "my pics"):
            (place / f"{colour}.png").write_bytes(png(colour))
    return tmp_path


def write(folder, rows, name="rows.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / name)


def built(source, side="eval", **keys):
    return DatasetConfig(kind="dataset", **{side: source}, **keys).build(None)


def prompts(source, **keys):
    environment = built(source, **keys)
    return [shown(environment.prompt_builder.messages(each)) for each in environment.eval_tasks]


def stage_task(folder, kind, row, **keys):
    stage = {"kind": kind, "data": write(folder, [row]), **keys}
    return RowDataset(Config(model={"base": "m"}, stages=[stage]).stages[0]).train[0]


def test_every_way_to_give_an_image_gives_the_same_one(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    shutil.copy(folder / "red.png", folder / "bare")
    values = [
        *("red.png", "./my pics/red.png", "my pics\\red.png", "~/red.png", " red.png ", "bare"),
        *(str(folder / "red.png"), (folder / "my pics/red.png").as_uri()),
        *(url("red"), encoded("red"), base64.encodebytes(png("red")).decode()),
        base64.urlsafe_b64encode(png("red")).decode().rstrip("="),
        {"bytes": encoded("red"), "path": "elsewhere.png"},
        {"bytes": None, "path": "red.png"},
        {"url": url("red")},
        {"image": "red.png"},
        ["red.png", None],
        '["red.png"]',
        "['red.png']",
        str({"bytes": png("red"), "path": None}),
    ]
    empty = [None, "", [], {"bytes": None, "path": None}]
    rows = [{"prompt": "Q", "Image": each} for each in values + empty]
    assert prompts(write(folder, rows)) == [["[red]Q"]] * len(values) + [["Q"]] * len(empty)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Q", ["[red][blue]Q"]),
        ("", ["[red][blue]"]),
        ("Is <image>\nlike <image>?", ["Is [red]\nlike [blue]?"]),
        ([{"role": "system", "content": "<image>"}, user(text("Q"))], ["<image>", "[red][blue]Q"]),
        ([user(PLACE, text("<image>")), REPLY, user(text("a"), text("b"), PLACE)], ["[red]<image>", "A.", "a\nb[blue]"]),
        ([user(PLACE | {"index": 1, "text": None}, text("Q") | {"index": None}, PLACE | {"index": 0})], ["[blue]Q[red]"]),
        ([user(PLACE | {"image": None, "image_url": {"url": None}}, PLACE)], ["[red][blue]"]),
        ([user(text("Q"), PLACE | {"path": "red.png"}, PLACE | {"path": "blue.png"})], ["Q[red][blue]"]),
        ([user(text("Q"), PLACE | {"path": "lime.png"})], ["[red][blue]Q[lime]"]),
        ("a \N{OBJECT REPLACEMENT CHARACTER}", ["[red][blue]a \N{REPLACEMENT CHARACTER}"]),
    ],
)  # fmt: skip
def test_a_columns_images_go_where_the_row_says(folder, prompt, expected):
    assert prompts(write(folder, [{"prompt": prompt, "images": ["red.png", "blue.png"]}])) == [expected]  # fmt: skip


@pytest.mark.parametrize(
    "part",
    [
        PLACE | {"image": "red.png"},
        PLACE | {"path": "red.png"},
        PLACE | {"url": url("red")},
        PLACE | {"source": {"type": "base64", "media_type": "image/png", "data": encoded("red")}},
        {"type": "image_url", "image_url": {"url": "red.png", "detail": "low"}},
        {"type": "input_image", "image_url": url("red")},
    ],
)
def test_a_part_may_carry_its_own_image(folder, part):
    messages = [user(text("Q"), part)]
    rows = [{"messages": messages}, {"messages": json.dumps(messages)}]
    assert prompts(write(folder, rows)) == [["Q[red]"]] * 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "rde.png"}, r"rde.png does not exist; did you mean `red.png`\?.*images = false"),
        ({"image": "cut.png"}, "cut.png is damaged"),
        ({"image": "http://127.0.0.1:9/a"}, "fetches no URL; download it"),
        ({"image": "a caption"}, "a caption does not exist"),
        ({"image": 7}, "an image must be a path, bytes"),
        ({"image": "red.png", "images": ["blue.png"]}, "another column hold images"),
        ({"image": "red.png", "prompt": "<image><image>"}, "2 `<image>` tags, but the row has 1 image"),
        ({"image": ["red.png"] * 2, "prompt": [user(PLACE)]}, "1 image part, but the row has 2 images"),
        ({"image": "red.png", "prompt": [user(PLACE | {"index": 1})]}, "must count from 0"),
        ({"image": None, "prompt": "<image>Q"}, "a place for an image, but `image` is empty"),
        ({"prompt": [user(PLACE)]}, "the part has no image"),
        ({"prompt": [user(PLACE | {"path": "gone.png"})]}, "`prompt.0.content`: .*gone.png does not exist"),
        ({"prompt": [user(text("Q")), {"role": "assistant", "content": [PLACE | {"path": "red.png"}]}, user(text("Q"))]}, "the assistant cannot write"),
    ],
)  # fmt: skip
def test_a_fault_is_named_with_its_row(folder, row, message):
    (folder / "cut.png").write_bytes(png("red")[:-30])
    with pytest.raises(InputError, match=f"rows.jsonl:2: .*{message}"):
        prompts(write(folder, [{"prompt": "Q", "image": "red.png"}, {"prompt": "Q"} | row]))


def test_a_column_is_used_only_if_it_holds_images(folder, caplog):
    rows = [{"prompt": "Q", "image": each} for each in ("python:3.12", "ghcr.io/a/b", "a cat", 3)]
    assert prompts(write(folder, rows)) == [["Q"]] * 4
    assert "`image` is not shown" in caplog.text
    caplog.clear()
    with pytest.raises(InputError, match=r":1: `image` holds images in other rows, but here 'pyt"):
        prompts(write(folder, [*rows, {"prompt": "Q", "image": "red.png"}]))
    source = write(folder, [{"prompt": "Q", "image": "gone.png", "more": {"photo": "red.png"}}])
    assert prompts(source, images=False) == [["Q"]]
    assert prompts(source, images="more.photo") == [["[red]Q"]]
    with pytest.raises(InputError, match="no row has the column `foto`"):
        prompts(source, images="foto")
    assert not caplog.text
    assert prompts(write(folder, [{"prompt": "Q", "photo": "red.png"}])) == [["Q"]]
    assert (
        '`photo` seems to hold images, which are not shown; set `images = "photo"`' in caplog.text
    )


def test_a_template_places_an_image_and_never_prints_one(folder):
    source = write(folder, [{"q": "Q", "image": "red.png"}])
    assert prompts(source, prompt="{{ q }} <image> {{ image.width }}") == [["Q [red] 4"]]
    with pytest.raises(InputError, match="an image cannot be written as text"):
        prompts(source, prompt="{{ image }}")


def test_a_set_need_not_have_the_column_that_it_inherits(folder):
    rows = {"a": {"photo": "red.png"}, "b": {"image": "blue.png"}, "c": {}}
    sets = [{"name": n, "data": write(folder, [{"prompt": "Q"} | r], n)} for n, r in rows.items()]
    first = {"kind": "dataset", "images": "photo", "graders": [{"kind": "math"}]}
    config = Config(model={"base": "m"}, environment=first, evaluation={"sets": sets})
    own = [environment_of_set(e, config.environment[0]).build(None) for e in config.evaluation.sets]
    found = [shown(each.prompt_builder.messages(each.eval_tasks[0])) for each in own]
    assert found == [["[red]Q"], ["[blue]Q"], ["Q"]]


def test_a_folders_names_may_be_spelled_as_on_macos_and_a_missing_one_is_noted(folder, caplog):
    (folder / "red.png").rename(folder / "cafe\N{COMBINING ACUTE ACCENT}.png")
    write(folder, [{"file_name": "café.png"}, {"file_name": ""}], "metadata.jsonl")
    assert prompts(str(folder), prompt="Q") == [["[red]Q"], ["Q"]]
    assert "metadata.jsonl:2: the row names no image" in caplog.text


def test_a_folder_of_images_is_read_through_its_metadata(folder):
    with (folder / "my pics/metadata.csv").open("w") as file:
        csv.writer(file).writerows([("file_name", "answer"), ("red.png", "r"), ("blue.png", "b")])
    for keys in ({}, {"images": "image"}, {"images": "file_name"}):
        assert prompts(str(folder / "my pics"), prompt="Q", **keys) == [["[red]Q"], ["[blue]Q"]]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user(PLACE, text("Q")), REPLY], "images": ["red.png"]},
        {"messages": [{"role": "user", "content": "Q", "images": [encoded("red")]}, REPLY]},
        {"conversations": [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A."}], "image": "red.png"},
        {"messages": [user({"type": "image_url", "value": "red.png"}, {"type": "text", "value": "Q"}), REPLY]},
        {"instruction": "Q", "output": "A.", "images": ["red.png"]},
        {"prompt": "Q", "completion": "A.", "image": "red.png"},
    ],
)  # fmt: skip
def test_sft_rows_of_each_layout_show_their_images(folder, row):
    assert shown(sft_messages(stage_task(folder, "sft", row))) == ["[red]Q", "A."]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A.", "rejected": "B."},
        {"prompt": [user(PLACE, text("Q"))], "chosen": [REPLY], "rejected": "B."},
        {"chosen": [user(PLACE, text("Q")), REPLY], "rejected": [user(PLACE, text("Q")), REPLY | {"content": "B."}]},
        {"conversations": [{"from": "human", "value": "<image>Q"}], "chosen": {"from": "gpt", "value": "A."}, "rejected": {"from": "gpt", "value": "B."}},
    ],
)  # fmt: skip
def test_pairs_of_each_layout_show_their_images(folder, row):
    pair = read_pair(stage_task(folder, "dpo", row | {"photo": "red.png"}, images="photo"))
    assert shown(pair.prompt + pair.chosen + pair.rejected) == ["[red]Q", "A.", "B."]
    assert pair.text is None


def test_only_a_caller_that_gives_folders_lets_a_message_name_a_file(folder):
    for name in (str(folder / "red.png"), (folder / "red.png").as_uri(), str(folder / "gone.png")):
        for message in (user(PLACE | {"path": name}), user(text("Q")) | {"images": [name]}):
            with pytest.raises(MessageError, match="no file is read"):
                read_messages([message])
    own = read_messages([user(text("Q"), PLACE | {"path": "red.png"})], folders=[folder])
    assert shown(own) == ["Q[red]"]
    assert read_messages(own) == own
    with pytest.raises(MessageError, match="only text may"):
        read_content([PLACE | {"url": url("red")}])


def test_tasks_are_told_apart_by_their_pictures_and_not_by_their_names(tmp_path):
    for number in range(40):
        for name in (f"{number}.png", f"copy{number}.png"):
            (tmp_path / name).write_bytes(png((number, 0, 0)))
    rows = [{"image": each.name} for each in sorted(tmp_path.iterdir())]
    environment = built(write(tmp_path, rows), "train", prompt="Which one?", held_out=10)
    train, held_out = (
        [task.row["image"].sha256 for task in side]
        for side in (environment.train_tasks, environment.eval_tasks)
    )
    assert (len(train), len(set(train)), len(set(held_out))) == (60, 30, 10)
    assert not {*train} & {*held_out}


@pytest.mark.parametrize("mapped", [False, True])
def test_an_overlap_needs_the_same_image(folder, mapped):
    (folder / "same.py").write_text("def row(row): return row")
    keys = {"map": f"{folder}/same.py:row"} if mapped else {}
    rows = [{"q": "What is shown here?", "image": f"{name}.png"} for name in ("red", "blue")]
    (folder / "my pics/blue.png").write_bytes(png("lime"))
    evaluated = built(write(folder, rows), prompt="{{ q }}", **keys).eval_tasks
    trained = built(write(folder / "my pics", rows), prompt="Look. {{ q }}", **keys).eval_tasks
    index = OverlapIndex(evaluated.store.fingerprints, evaluated.indices)
    assert list(index.pairs(trained.fingerprints())) == [(0, 0)]


def test_a_text_row_keeps_its_hashes_beside_rows_with_images(folder):
    rows = [{"prompt": "An image?", "image": None}, {"prompt": "Q", "image": "red.png"}]
    both = [built(write(folder, rows), **keys).eval_tasks for keys in ({}, {"images": False})]
    assert len({(each[0].id, str(next(each.fingerprints()))) for each in both}) == 1


def test_python_gives_and_is_given_pil_images(folder):
    (folder / "own.py").write_text(
        "from PIL import Image, ImageOps\n"
        "rows = [{'prompt': 'Q', 'image': Image.new('RGB', (8, 8), 'yellow')}]\n"
        "def invert(row): return {'image': [ImageOps.invert(row['image'].convert('RGB'))]}\n"
        "def shrink(row):\n"
        "    assert isinstance(row['image'], Image.Image) and row['image']['bytes']\n"
        "    row['image'].thumbnail((2, 2))\n"
        "    return row\n"
    )
    assert prompts(f"{folder}/own.py:rows", map=f"{folder}/own.py:invert") == [["[blue]Q"]]
    task = built(f"{folder}/own.py:rows", map=f"{folder}/own.py:shrink").eval_tasks[0]
    assert task.row["image"].width == 2


def test_a_picture_that_python_never_touches_keeps_its_file(folder):
    PIL.new("RGB", (4, 4)).save(folder / "a.jpg")
    (folder / "own.py").write_text(
        "from PIL import Image\n"
        f"def rows(): yield {{'prompt': 'Q', 'image': Image.open('{folder}/a.jpg')}}\n"
        "def measure(row): return {'size': row['image'].size}\n"
    )
    row = built(f"{folder}/own.py:rows", map=f"{folder}/own.py:measure").eval_tasks[0].row
    assert (file_content(row["image"]), row["size"]) == ((folder / "a.jpg").read_bytes(), [4, 4])


def test_the_images_of_a_parquet_file_do_not_stay_in_memory(tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    files = [png("red") + Random(n).randbytes(50_000) for n in range(40)]
    rows = [{"prompt": "Q", "images": [{"bytes": each, "path": None}]} for each in files]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    built(str(tmp_path / "rows.parquet"))  # whatever it imports is not counted
    tracemalloc.start()
    tasks = list(built(str(tmp_path / "rows.parquet")).eval_tasks)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < sum(map(len, files)) / 5
    sent = pickle.loads(pickle.dumps(tasks))
    assert [file_content(task.row["images"][0]) for task in sent] == files


@pytest.mark.slow
def test_a_data_set_is_read_from_memory_and_from_its_saved_folder(tmp_path):
    datasets = pytest.importorskip("datasets")
    from orchestrator.data.python import as_rows

    stored = {"bytes": png("red"), "path": None}
    data = datasets.Dataset.from_list([{"prompt": "Q", "images": [stored]}])
    data = data.cast_column("images", datasets.Sequence(datasets.Image()))
    assert list(as_rows(data)) == [{"prompt": "Q", "images": [stored]}]
    datasets.DatasetDict(test=data).save_to_disk(tmp_path / "saved")
    assert prompts(str(tmp_path / "saved/test")) == [["[red]Q"]]
    assert prompts({"hub": str(tmp_path / "saved"), "split": "test"}) == [["[red]Q"]]


def validated(folder, rows, sees, kind="dataset", **keys):
    (folder / "model").mkdir(exist_ok=True)
    own = {"model_type": "gemma3", "vision_config": {}} if sees else {"model_type": "llama"}
    (folder / "model/config.json").write_text(json.dumps(own))
    table = {"kind": kind, "eval" if kind == "dataset" else "data": write(folder, rows), **keys}
    tables = {"environment": table} if kind == "dataset" else {"stages": [table]}
    config = Config(model={"base": "a/b" if sees is None else str(folder / "model")}, **tables)
    stages = read_run_data(config, folder / "c.toml", trains=True).stages.values()
    return config, [(e.severity, e.line, e.message) for data in stages for e in data.issues]


@pytest.mark.parametrize(("sees", "severity"), [(True, "error"), (False, "warning"), (None, "warning")])  # fmt: skip
def test_only_a_model_that_sees_needs_the_images_of_an_unnamed_column(folder, sees, severity):
    rows = [{"prompt": "Q"}, {"prompt": "R", "image": "gone.png"}]
    config, issues = validated(folder, rows, sees)
    assert [each[:2] for each in issues] == [(severity, 2)]
    assert validated(folder, rows, sees, images=False)[1] == []
    if sees is False:
        with RunImages(image_rules(config, folder / "c.toml")).shared():
            assert config.environment[0].build(None).eval_tasks[1].row == rows[1]


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("dataset", {"prompt": "<image>Q"}),
        ("dataset", {"prompt": [user(PLACE)]}),
        ("sft", {"prompt": "Q", "completion": "A."}),
        ("dpo", {"prompt": "Q", "chosen": "A.", "rejected": "B."}),
    ],
)
def test_a_text_model_is_refused_rows_that_depend_on_their_images(folder, kind, row):
    ((severity, line, message),) = validated(folder, [row | {"image": "red.png"}], False, kind)[1]
    assert (severity, line) == ("error", 1)
    assert "the model cannot read images" in message


def test_validation_notices_a_file_that_was_damaged_since_the_last_time(folder):
    rows = [{"prompt": "Q", "image": "red.png"}]
    assert validated(folder, rows, True)[1] == []
    (folder / "red.png").write_bytes(png("red")[:-30])
    assert "red.png is damaged" in validated(folder, rows, True)[1][0][2]


def test_a_changed_image_file_is_noticed_even_after_a_move(folder):
    own = folder / "my pics"
    config, _ = validated(own, [{"prompt": "Q", "images": ["red.png", "blue.png"]}], True)
    with (images := RunImages()).shared():
        config.environment[0].build(None)
    images.save(folder, config.needs)
    assert not list(ImageRecord.of(folder).changes())
    moves = {str(own / "rows.jsonl"): (moved := str(own.rename(folder / "new") / "rows.jsonl"))}
    (folder / "new/blue.png").write_bytes(png("lime"))
    change = f"its image {folder}/new/blue.png has changed"
    record = ImageRecord.of(folder).moved(moves, folder / "inputs", lambda same: same)
    assert list(record.changes()) == [(moved, change)]


def test_a_folder_of_classes_gives_each_image_its_folders_name(tmp_path):
    root = tmp_path / "data/train"
    for name, colour in (("train/1.PNG", "red"), ("car/1.png", "blue"), ("car/old/2.png", "lime")):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(colour))
    for other in ("car/._1.png", "car/Thumbs.db", "README.md"):
        (root / other).write_text("x")
    rows = DatasetConfig.model_validate({"kind": "dataset", "train": str(root)}).train
    found = [each.row for each in open_rows(rows, images=ImageColumns("image"))]
    labelled = [(row["label"], NAMES[pixels(row["image"]).getpixel((0, 0))]) for row in found]
    assert labelled == [("car", "blue"), ("car", "lime"), ("train", "red")]
    assert f"splits, such as {root}" in missing_file_issue("train", root.parent).message
    (root / "car/rows.parquet").touch()  # a copy of a hub's data set may have pictures too
    assert not rows.has_class_folders


def test_a_fault_in_a_folder_of_classes_names_the_folder_and_a_fix_that_fits(tmp_path):
    for colour in COLOURS:
        (own := tmp_path / "photos" / colour).mkdir(parents=True)
        (own / "1.png").write_bytes(png(colour) * (colour != "red"))
    (tmp_path / "config.json").write_text('{"model_type": "gemma3", "vision_config": {}}')
    environment = {"kind": "dataset", "eval": str(own.parent)}
    config = Config(model={"base": str(tmp_path)}, environment=environment)
    stages = read_run_data(config, tmp_path / "c.toml", trains=True).stages.values()
    no_prompt, empty = (issue for data in stages for issue in data.issues)
    assert re.match("no row of photos has .*; ask about the image", no_prompt.message)
    assert (empty.file, empty.line) == (str(own.parent), None)
    assert empty.message == f"row 3: `image`: the image {own.parent}/red/1.png is an empty file"


def questions(folder, pictures, each, **more):
    for number in range(pictures):
        (folder / f"{number}.png").write_bytes(png((number, 9, 9)))
    pairs = ((n, k) for n in range(pictures) for k in range(each))
    return [{"prompt": f"Is it {k}?", "images": [f"{n}.png", *more.values()]} for n, k in pairs]


@pytest.mark.parametrize(("held_out", "more"), [(10, {}), (0.3, {}), (10, {"logo": "red.png"})])
def test_a_split_keeps_the_questions_about_an_image_on_one_side(folder, held_out, more):
    environment = built(write(folder, questions(folder, 20, 4, **more)), "train", held_out=held_out)
    train, evaluated = (
        [task.row["images"][0] for task in side]
        for side in (environment.train_tasks, environment.eval_tasks)
    )
    assert not {*train} & {*evaluated}
    assert len(train) == 4 * (20 - len({*evaluated}))
    assert len(evaluated) == (10 if held_out == 10 else 80 - len(train))


def test_an_image_that_half_of_the_rows_share_is_not_lost_to_training(folder):
    environment = built(write(folder, questions(folder, 2, 30)), "train", held_out=5)
    assert (len(environment.train_tasks), len(environment.eval_tasks)) == (55, 5)


def test_validation_warns_of_an_evaluated_image_that_is_trained_on(folder):
    rows = [{"prompt": "What is this?", "image": f"{name}.png"} for name in ("red", "blue")]
    train = write(folder, [{"prompt": "Is it a cat?", "image": "my pics/blue.png"}], "train.jsonl")
    config, _ = validated(folder, rows, True, train=train)
    (issue,) = read_run_data(config, folder / "c.toml", trains=True).issues
    assert "1 of 2 evaluation prompts is also trained on" in issue.message
    assert "has an image of" in issue.message


def showing(text, rows):
    """The fingerprints of rows that each show the pictures with these numbers."""
    images = ([read_image(png((n, 0, 0))) for n in own] for own in rows)
    tasks = (Task("", {"question": f"{text}{n}", "images": own}) for n, own in enumerate(images))
    return Fingerprints(map(ColumnFingerprinter(("question",)), tasks))


@pytest.mark.parametrize(
    ("tasks", "trained", "overlap", "left_out"),
    [
        ([[1], [2], [3], [4]], [[2], [5], [6]], {1}, {0}),
        ([[0, 1], [0, 2], [0, 3], [0, 4]], [[0, 2], [0], [6], [7]], {1}, {0}),
        ([[0], [0], [0], [0]], [[0], [5], [6]], set(), set()),
        ([[8, 1], [8, 2], [9, 3], [9, 4]], [[8, 5], [9, 6], [4], [7]], {3}, {2}),
        ([[1], [2], [3], [4]], [[1, 5], [1, 6], [1, 2], [7]], {0, 1}, {2}),
    ],
    ids=["other text", "a logo", "only a logo", "a pool of examples", "a task is the example"],
)
def test_a_task_is_known_by_its_own_image_and_not_by_shared_ones(tasks, trained, overlap, left_out):
    index, training = OverlapIndex(showing("a", tasks), range(4)), showing("b", trained)
    assert {task for task, _ in index.pairs(training)} == overlap
    assert index.rows_with_own_images(training, range(len(training))) == left_out


def test_an_agents_tasks_with_one_question_differ_by_their_images():
    rows = [{"question": "What is this?", "image": read_image(png(each))} for each in COLOURS]
    assert len({ColumnFingerprinter()(Task("", row)).key for row in rows}) == 3


def test_an_endpoint_is_asked_text_rows_whose_pictures_it_cannot_be_shown(folder, monkeypatch):
    def asked(*images, prompt="Q"):
        source = write(folder, [{"prompt": prompt, "image": each} for each in images])
        config = Config(model={"base": "m"}, topology={"engine": "openai", "url": "http://127.0.0.1:9/v1"})  # fmt: skip
        with RunImages(image_rules(config, folder / "c.toml", is_launched=True)).shared():
            return prompts(source)

    assert asked("http://127.0.0.1:9/a.png", "gone.png") == [["Q"]] * 2
    assert asked("red.png") == [["[red]Q"]]
    for images, prompt in ((("gone.png", "red.png"), "Q"), (("gone.png",), "<image>Q")):
        with pytest.raises(InputError, match=r"rows\.jsonl:1: .*gone\.png"):
            asked(*images, prompt=prompt)
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert asked("red.png") == [["Q"]]
    ((severity, *_),) = validated(folder, [{"prompt": "Q", "image": "gone.png"}], sees=True)[1]
    assert severity == "warning"
    with pytest.raises(InputError, match="`vision` extra is not installed; install it"):
        asked("red.png", prompt="<image>Q")


@pytest.mark.slow
def test_a_data_set_on_the_hub_cannot_name_any_image_on_the_machine(folder, monkeypatch):
    pytest.importorskip("datasets")
    monkeypatch.chdir(folder / "my pics")
    (folder / "own.py").write_text("def row(row): return {'image': '../' + row['image']}")

    def read(image, **keys):
        text = json.dumps({"prompt": "Q", "image": image})
        monkeypatch.setattr("orchestrator.data.readers.read_hub", lambda _: iter([(1, text)]))
        return prompts({"hub": "a/b", "split": "train"}, **keys)

    assert read("red.png") == read("red.png", map=f"{folder}/own.py:row") == [["[red]Q"]]
    for image in ("../red.png", str(folder / "red.png"), {"bytes": None, "path": "../red.png"}):
        with pytest.raises(InputError, match="may name only files in its download"):
            read(image)
