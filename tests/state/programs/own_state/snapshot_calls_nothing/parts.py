import functools

AUTO, CALLS = object(), []


@functools.cache
def load(mode):
    CALLS.append("load")
    return 1


class Lazy:
    @property
    def rows(self):
        CALLS.append("rows")

    @functools.cached_property
    def table(self):
        CALLS.append("table")


lazy = Lazy()
