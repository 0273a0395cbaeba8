"""Shortening the product's own limits in a test's script."""


def override(module, **values):
    """Return a line that sets constants of an isolate module, and fails if one of them is not there."""
    return f"import unittest.mock; unittest.mock.patch.multiple('isolate.{module}', **{values!r}).start()"
