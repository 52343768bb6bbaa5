import pytest


def long(*values):
    """Parameters whose case is left out under --short."""
    return pytest.param(*values, marks=pytest.mark.long)
