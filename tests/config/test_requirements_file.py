from pathlib import Path

import pytest

from orchestrator.config.requirements_file import CONSTRAINTS, parse_requirements, read_requirements
from orchestrator.errors import InputError
from orchestrator.sandbox.requirements.files import portable_requirements, row_requirements

COMPILED = """\
# This file was generated
--extra-index-url https://index.invalid/simple

attrs==23.1.0 \\
    --hash=sha256:aa \\
    --hash sha256:bb
    # via pytest
tomli==2.0.1 ; python_version < "3.11"   # only there
rich[jupyter] >= 13
-e git+https://git.invalid/a/b.git@1f2e#egg=b
c @ https://files.invalid/c-1.zip#sha256=cc
"""
RESOLVED = """\
--extra-index-url=https://index.invalid/simple
attrs==23.1.0 --hash=sha256:aa --hash=sha256:bb
tomli==2.0.1 ; python_version < "3.11"
rich[jupyter] >= 13
git+https://git.invalid/a/b.git@1f2e#egg=b
c @ https://files.invalid/c-1.zip#sha256=cc
"""
PYLOCK = """\
lock-version = "1.0"
[[packages]]
name = "one"
version = "1"
marker = "sys_platform == 'linux'"
index = "https://index.invalid/simple"
sdist = { url = "https://files.invalid/one-1.tar.gz", hashes = { sha256 = "bb" } }
wheels = [{ url = "https://files.invalid/one-1-py3-none-any.whl", hashes = { sha256 = "aa" } }]
[[packages]]
name = "two"
wheels = [{ path = "two-2-py3-none-any.whl", hashes = { sha256 = "cc" } }]
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder / next(iter(files))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_comments_encodings_and_line_endings_change_nothing(tmp_path, encoding, newline):
    (tmp_path / "r.txt").write_text(COMPILED, encoding, newline=newline)
    assert read_requirements(tmp_path / "r.txt").text == RESOLVED
    assert portable_requirements(RESOLVED) == RESOLVED


def test_includes_are_inlined_and_each_path_starts_at_its_own_file(tmp_path):
    inner = "-f .\n./a-1.whl ; os_name == 'posix'\nb[x] @ file:b-1.whl\nb-1.whl[x]\n-c ../pins.txt"
    files = {"r.txt": '-r "sub dir/base.txt"\nlast', "sub dir/base.txt": inner, "pins.txt": "a<2"}
    read = read_requirements(
        write(tmp_path, files | {"sub dir/a-1.whl": "", "sub dir/b-1.whl": ""})
    )
    url = f"file://{tmp_path}/sub%20dir"
    assert read.text.splitlines() == [
        f"--find-links={url}",
        f"{url}/a-1.whl ; os_name == 'posix'",
        f"b[x] @ {url}/b-1.whl",
        f"{tmp_path}/sub dir/b-1.whl[x]",
        "last",
        CONSTRAINTS,
        "a<2",
    ]
    assert read.files == [tmp_path / name for name in files]
    assert parse_requirements(read.text, Path("/elsewhere")).text == read.text


def test_a_pylock_file_keeps_its_pins_markers_and_hashes(tmp_path):
    file = write(tmp_path, {"pylock.toml": PYLOCK, "two-2-py3-none-any.whl": ""})
    assert read_requirements(file).lines == [
        "one==1 ; sys_platform == 'linux' --hash=sha256:aa --hash=sha256:bb",
        f"two @ file://{tmp_path}/two-2-py3-none-any.whl --hash=sha256:cc",
        "--extra-index-url=https://index.invalid/simple",
    ]


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("r.txt", "a\n-e .", r"r.txt:2: `.` is the project's own folder"),
        ("r.txt", ".[test]", "the project's own folder"),
        ("r.txt", "numpy=1.26=py311_0", "r.txt:1: 'numpy=1.26=py311_0' is not a requirement"),
        ("r.txt", "numpy pandas", "one on each line"),
        ("r.txt", "six @ file:///absent/six_17/work", "pip list --format=freeze"),
        ("r.txt", "-f wheels", "wheels does not exist"),
        ("r.txt", "--target /tmp", "option --target not recognized"),
        ("r.txt", "torch --index-url https://index.invalid", "--index-url needs a line of its own"),
        ("r.txt", "a==1\n--hash=sha256:aa", "belongs to a package"),
        ("r.txt", "-r r.txt", "includes itself"),
        ("r.txt", "-r base.txt", "r.txt:1: there is no file"),
        (
            "r.txt",
            "-r https://ann:pw@files.invalid/r.txt",
            r"https://\*+@files.invalid/r.txt could",
        ),
        ("uv.lock", "version = 1", "uv export"),
        ("pyproject.toml", "[project]", "not a requirements file"),
        ("pylock.toml", "lock-version = 1", "nor a `pylock.toml`"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, text, reason):
    with pytest.raises(InputError, match=reason):
        read_requirements(write(tmp_path, {name: text}))


def test_a_row_has_text_or_names_a_file_of_the_project(tmp_path):
    write(tmp_path, {"project/r.txt": "a==1 # why\n", "private.txt": "word"})
    folder = tmp_path / "project"
    assert {row_requirements(each, folder) for each in ("a==1", "r.txt", "-r r.txt")} == {"a==1\n"}
    for cell in ("../private.txt", f"-r {tmp_path}/private.txt"):
        with pytest.raises(ValueError, match="is outside"):
            row_requirements(cell, folder)
    with pytest.raises(ValueError, match="holds a password"):
        row_requirements("-i https://ann:pw@index.invalid\na", folder)


@pytest.mark.parametrize(
    "text",
    ["-f /", "-i https://token@index.invalid", "-i https://${HOST}", f"a\n{CONSTRAINTS}\na<2"],
)
def test_what_needs_this_machine_goes_to_no_service(text):
    with pytest.raises(ValueError, match=r"this machine|does not send|constraints"):
        portable_requirements(text)
