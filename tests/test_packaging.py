import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.needs import missing
from tests.support.servers import REPOSITORY

BUILT = shutil.ignore_patterns("__pycache__", "static", "dist", "node_modules")


@pytest.fixture
def source(tmp_path):
    """A fresh copy, as a clone would be."""
    for name in ("server", "web"):
        shutil.copytree(REPOSITORY / name, tmp_path / name, ignore=BUILT)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, tmp_path)
    return tmp_path


def build_wheel(source, **environment):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel"]
    subprocess.run(command, check=True, cwd=source, env=os.environ | environment)
    (wheel,) = source.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(source / "installed")
        return {name for name in archive.namelist() if name.startswith("warmchat/")}


def write_extension(source):
    command = [sys.executable, "-m", "warmchat", "extension", source / "unpacked"]
    return subprocess.run(command, cwd=source / "installed", env={"PATH": ""}, capture_output=True, text=True)


def test_the_wheel_holds_the_whole_package_with_the_page_and_the_extension(source):
    if not shutil.which("npm"):
        missing("Node is not installed")
    packaged = build_wheel(source, npm_config_prefer_offline="true")
    files = [path for path in (source / "server" / "warmchat").rglob("*") if path.is_file()]
    assert packaged == {path.relative_to(source / "server").as_posix() for path in files}
    assert "warmchat/static/chat/index.html" in packaged
    assert write_extension(source).returncode == 0 and (source / "unpacked" / "worker.js").exists()


def test_without_node_the_wheel_is_still_built_and_says_what_it_lacks(source):
    packaged = build_wheel(source, PATH="")
    assert "warmchat/app.py" in packaged and not [name for name in packaged if "static" in name]
    assert "without Node" in write_extension(source).stderr
