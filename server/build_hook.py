"""Builds the chat page and the extension into the package, where there is a Node to do it with."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SKIP = "WARMCHAT_SKIP_WEB"


def _has_node() -> bool:
    if not (shutil.which("npm") and (node := shutil.which("node"))):
        return False
    printed = subprocess.run([node, "--version"], capture_output=True, text=True).stdout
    version = tuple(map(int, re.findall(r"\d+", printed)[:2]))
    return (20, 19) <= version < (21, 0) or version >= (22, 12)  # Vite's own range


def build_web(web: Path) -> bool:
    """False if it was left out, which is no failure: the server then says at `/` what is missing."""
    if os.environ.get(SKIP) or not _has_node():
        return False
    installed, lock = web / "node_modules" / ".package-lock.json", web / "package-lock.json"
    outdated = not installed.exists() or installed.stat().st_mtime < lock.stat().st_mtime
    for command in [["ci", "--ignore-scripts", "--include=dev"]] * outdated + [["run", "build"]]:
        if subprocess.run([shutil.which("npm") or "npm", *command], cwd=web).returncode:
            raise RuntimeError(f"`npm {' '.join(command)}` failed: set {SKIP}=1 to install without the chat page")
    return True


class WebBuild(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An editable install serves the checkout's files, which the Makefile keeps up to date.
        if version != "editable" and not build_web(Path(self.root) / "web"):
            self.app.display_warning("The chat page and the extension are left out: they need Node 20.19 or 22.12+")


if __name__ == "__main__":
    if not build_web(Path(__file__).parents[1] / "web"):
        print("The chat page and the extension are not built: they need Node 20.19 or 22.12+")
