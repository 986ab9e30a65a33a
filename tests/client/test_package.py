"""The distribution `warmchat-client`, as someone who has not installed the server gets it."""

import asyncio
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support.servers import PATIENCE, REPOSITORY

PROJECT = REPOSITORY / "clients" / "python"
PROGRAM = """
import asyncio, importlib.util, sys

sys.path.insert(0, sys.argv[1])
assert not any(map(importlib.util.find_spec, ["warmchat", "torch", "numpy"]))

from warmchat_client import Sessions, connect

async def main(url):
    for msgpack in (False, True):
        async with connect(url, "s", msgpack=msgpack) as chat:
            reply = await chat.send("say One. Two.")
            print([sentence async for sentence in reply.sentences()])
    print([session["id"] for session in (await Sessions(url).list())["sessions"]])

asyncio.run(main(sys.argv[2]))
"""


def build(project, target, folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder], check=True, cwd=project)
    (built,) = folder.iterdir()
    return built


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def project_in(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def link_dependencies(requirements, site):
    """Link these distributions, and those that they require, from the tests' environment into `site`."""
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            distribution = metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(distribution.locate_file(name))
            link_dependencies(distribution.requires or (), site)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(PROJECT, "wheel", tmp_path_factory.mktemp("wheel"))


async def test_the_wheel_works_with_only_the_dependencies_that_it_declares(wheel, start_server, tmp_path):
    shutil.unpack_archive(wheel, site := tmp_path / "site", "zip")
    (installed,) = metadata.distributions(path=[str(site)])
    link_dependencies(installed.requires, site)
    command = [sys.executable, "-I", "-S", "-c", PROGRAM, site, (await start_server()).url]
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.stdout.splitlines() == ["['One. ', 'Two.']"] * 2 + ["['s']"], result.stderr


def test_it_can_be_installed_beside_the_server(wheel):
    assert all(name.startswith("warmchat_client") for name in contents(wheel))
    client, server = project_in(PROJECT), project_in(REPOSITORY)
    assert set(client["dependencies"]) <= set(server["dependencies"]) and client["version"] == server["version"]


def test_the_source_archive_builds_the_same_wheel_away_from_the_repository(wheel, tmp_path):
    with tarfile.open(build(PROJECT, "sdist", tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    assert contents(build(source, "wheel", tmp_path / "wheel")) == contents(wheel)
