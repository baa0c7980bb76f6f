"""`make gpu-kit`, on a made-up index of wheels."""

from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

from tests.gpu.kit import KitError, fill, gather, keep_one_cuda_version, wanted

INDEX = {
    "top": {"1": ["torch>=2", "Shared_Part", "middle[more]", 'for-311; python_version < "3.12"']},
    "middle": {"1": ["shared-part<2", 'asked; extra == "more"', 'unasked; extra == "other"']},
    "shared-part": {"2": [], "1": ["top"]},
    "asked": {"1": []},
}


def wheel(folder, name, version, files):
    file = folder / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
    with ZipFile(file, "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return file


def test_dependencies_are_followed_except_for_what_the_machine_has(tmp_path):
    def download(requirements):
        for each in map(Requirement, requirements):
            version = next(each.specifier.filter(INDEX[each.name]))
            fields = "".join(f"Requires-Dist: {r}\n" for r in INDEX[each.name][version])
            yield wheel(tmp_path, each.name, version, {"x.dist-info/METADATA": fields})

    wheels = gather(["top", "transformers"], download, {"python_version": "3.12"})
    names = sorted(each.name.removesuffix("-py3-none-any.whl") for each in wheels)
    assert names == ["asked-1", "middle-1", "shared_part-1", "top-1"]


def test_the_kit_is_for_training_trl_and_bitsandbytes():
    assert {"pydantic", "starlette", "trl", "bitsandbytes"} <= {
        Requirement(r).name for r in wanted()
    }


def test_bitsandbytes_keeps_the_libraries_for_the_cpu_and_one_cuda_version(tmp_path):
    names = [f"b/libbitsandbytes_{kind}.so" for kind in ("cpu", "cuda130", "cuda128", "rocm72")]
    files = dict.fromkeys(names, "") | {"b.dist-info/RECORD": "".join(f"{n},,\n" for n in names)}
    file = wheel(tmp_path, "bitsandbytes", "1", files)
    with pytest.raises(KitError, match=r"no library for CUDA 11\.0: cuda128, cuda130, rocm72"):
        keep_one_cuda_version(file, "11.0")
    keep_one_cuda_version(file, "13.0")
    with ZipFile(file) as archive:
        assert archive.namelist() == [*names[:2], "b.dist-info/RECORD"]
        assert archive.read("b.dist-info/RECORD").decode().split(",,\n") == [*names[:2], ""]


def test_a_kit_replaces_the_last_one_unless_it_is_too_large(tmp_path):
    old, new = (wheel(tmp_path, "a", version, {"data": "x" * 2**20}) for version in "12")
    folder = tmp_path / "kit"
    fill(folder, [old], max_mib=1.5)
    with pytest.raises(KitError, match=r"2\.0 MiB, which is over the limit of 1\.5"):
        fill(folder, [old, new], max_mib=1.5)
    assert [each.name for each in folder.iterdir()] == [old.name]
    fill(folder, [new], max_mib=1.5)
    assert [each.name for each in folder.iterdir()] == [new.name]
