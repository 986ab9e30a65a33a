"""Builds the package `warmchat_client` from `warmchat.client` and the modules of the server that it imports.

The imports are renamed, as when a library is vendored. The client and the server then share their source but no
installed file, so either can be installed or removed beside the other.
"""

import ast
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "warmchat_client"
FROM_IMPORT = re.compile(r"^( *from )(warmchat[\w.]*)(?= import )", re.MULTILINE)


def renamed(module: str) -> str:
    inside_client, count = re.subn(r"^warmchat\.client\b", PACKAGE, module)
    return inside_client if count else f"{PACKAGE}._server{module.removeprefix('warmchat')}"


def source_of(module: str, server: Path) -> Path | None:
    path = server.joinpath(*module.split("."))
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


def imported_by(source: str) -> Iterator[str]:
    """The names in `warmchat` that may be modules."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.split(".")[0] == "warmchat":
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def write_package(server: Path, target: Path) -> None:
    wanted, seen = ["warmchat.client"], {""}
    while wanted:
        if (module := wanted.pop()) in seen:
            continue
        seen.add(module)
        wanted.append(module.rpartition(".")[0])
        if file := source_of(module, server):
            source = file.read_text("utf-8")
            wanted += imported_by(source)
            path = target.joinpath(*renamed(module).split("."))
            path = path / file.name if file.name == "__init__.py" else path.with_suffix(".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(FROM_IMPORT.sub(lambda match: match[1] + renamed(match[2]), source), "utf-8")
    (target / PACKAGE / "py.typed").touch()


class ClientBuild(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        root, target = Path(self.root), Path(self._folder.name)
        if not (root / PACKAGE).is_dir():  # an unpacked source archive has it already
            write_package(root.parents[1] / "server", target)
            build_data["force_include"][str(target / PACKAGE)] = PACKAGE

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
