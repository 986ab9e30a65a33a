import subprocess
import sys
import zipfile

from tests.support.servers import REPOSITORY


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], check=True, cwd=REPOSITORY
    )
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    source = REPOSITORY / "server"
    files = [path for path in source.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    with zipfile.ZipFile(wheel) as archive:
        packaged = {name for name in archive.namelist() if name.startswith("warmchat/")}
    assert packaged == {path.relative_to(source).as_posix() for path in files}
