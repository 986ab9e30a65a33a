import importlib
from pathlib import Path

import pytest

SCRIPTS = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if path != Path(__file__))


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_measuring_script_still_finds_what_it_imports(script):
    assert importlib.import_module(f"tests.measure.{script}").__doc__
