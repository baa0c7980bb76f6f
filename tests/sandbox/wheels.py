"""Tiny packages for the tests of requirements, so that pip needs no index."""

import tarfile
import zipfile

# A build backend with no dependencies, which leaves a file behind to show that it has run.
BACKEND = """
import pathlib, shutil
pathlib.Path({canary!r}).touch()
def build_wheel(folder, *_, **__):
    return pathlib.Path(shutil.copy(next(pathlib.Path().glob("*.whl")), folder)).name
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def make_wheel(folder, name, version="1.0", requires=(), files=()):
    """Its module has `VERSION`, and its script prints that."""
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    contents = {
        f"{name}.py": f"VERSION = {version!r}\ndef main(): print({name!r}, VERSION)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        **dict(files),
    }
    contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in contents.items():
            archive.writestr(path, text)
    return wheel


def make_source_folder(folder, name, canary):
    make_wheel(folder, name)
    (folder / "backend.py").write_text(BACKEND.format(canary=str(canary)))
    (folder / "pyproject.toml").write_text(PYPROJECT)
    return folder


def make_source_archive(folder, name, canary):
    source = make_source_folder(folder / f"{name}-1.0", name, canary)
    archive = folder / f"{name}-1.0.tar.gz"
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(source, source.name)
    return archive
