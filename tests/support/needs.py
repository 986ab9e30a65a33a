import os

import pytest


def missing(reason):
    """Skip a test that lacks a program, except in CI, which must have them all."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)
