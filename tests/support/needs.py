import os

import pytest


def missing(reason):
    """Skip a test that lacks a program, except in CI, which must have them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
