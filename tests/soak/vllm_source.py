"""What a release of vLLM declares, read from its source, which can't be imported without a GPU."""

import ast
import re
import typing
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace

import pydantic

from tests.soak.peers import peer_source


class Source:
    def __init__(self, release):
        self.release, self.root = release, peer_source("vllm", release)

    def text(self, path):
        return (self.root / "vllm" / path).read_text()

    def code(self, path, name):
        """Of the file's functions with this name, on one line and without comments."""
        nodes = ast.walk(ast.parse(self.text(path)))
        found = [ast.unparse(each) for each in nodes if getattr(each, "name", "") == name]
        assert found, f"{path} has no {name}"
        return " ".join(" ".join(found).split())

    @cached_property
    def _statements(self):
        folders = [self.root / "vllm" / name for name in ("entrypoints", "config", "engine")]
        files = sorted(file for folder in folders for file in folder.rglob("*.py"))
        files.append(self.root / "vllm/sampling_params.py")
        return [node for file in files for node in ast.parse(file.read_text()).body]

    @cached_property
    def variables(self):
        """With their defaults, where those are plain."""
        found = dict.fromkeys(re.findall(r'^    "(VLLM_\w+)":', self.text("envs.py"), re.M))
        defaults = re.findall(r"^    (VLLM_\w+): int = (\d+)", self.text("envs.py"), re.M)
        return found | {name: int(value) for name, value in defaults}

    def fields(self, name):
        """Of the class and its bases."""
        node = next((n for n in self._statements if getattr(n, "name", "") == name), None)
        if node is None:
            return {}
        fields = {k: v for base in node.bases for k, v in self.fields(ast.unparse(base)).items()}
        return fields | {n.target.id: n for n in node.body if isinstance(n, ast.AnnAssign)}

    def check(self, annotation, value, default=None):
        """Against the type, and the bounds of a `Field` that is the default."""
        kind = self.evaluate(annotation)
        if default is not None and ast.unparse(default).startswith("Field("):
            bounds = {k.arg: k.value for k in default.keywords if k.arg in ("ge", "le")}
            bounds = {name: self.evaluate(bound) for name, bound in bounds.items()}
            kind = typing.Annotated[kind, pydantic.Field(**bounds)]
        pydantic.TypeAdapter(kind).validate_python(value, strict=True)

    def evaluate(self, node):
        known = vars(typing) | {"Field": pydantic.Field, "envs": SimpleNamespace(**self.variables)}
        for name in {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} - set(known):
            with suppress(StopIteration):  # a built-in
                known[name] = self.constant(name)
        return eval(ast.unparse(node), known)

    def constant(self, name):
        for node in self._statements:
            match node:
                case ast.Assign([ast.Name(id)], value) | ast.AnnAssign(ast.Name(id), _, value):
                    if id == name:
                        return self.evaluate(value)
        raise StopIteration

    @cached_property
    def routes(self):
        """Each handler, by method and path."""
        found = {}
        for node in self._statements:
            for function in ast.walk(node):
                for decorator in getattr(function, "decorator_list", ()):
                    if match := re.match(r"router\.(\w+)\('(.+?)'", ast.unparse(decorator)):
                        found[match[1].upper(), match[2]] = function
        return found

    @cached_property
    def options(self):
        """Those of `vllm serve`, each with its declaration if it is a field."""
        flags = re.findall(r'"--([a-z0-9-]+)"', self.text("engine/arg_utils.py"))
        engine = self.fields("EngineArgs")
        names = (flag.replace("-", "_") for flag in flags)
        return {name: engine.get(name) for name in names} | self.fields("FrontendArgs")
