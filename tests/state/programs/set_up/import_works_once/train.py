"""A module's import works only once."""

from runner import run, tell

import once

tell(str(run(once.f, [0], on_error="keep")[0]))
