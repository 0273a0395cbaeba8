"""A backend adds a row to the table of libraries."""

import isolate
from runner import run, tell

import lib


class Lib(isolate.Backend):
    name = module = "lib"
    carries = ("lib.set_*",)

    def capture(self):
        return dict(lib.STATE)

    def restore(self, state):
        lib.STATE.update(state)


isolate.register_backend(Lib)
lib.set_mode("fast")
tell(run(lambda _: lib.STATE["mode"], [0]))
