"""Values that an import draws or stamps are the caller's."""

from runner import run, tell

import data

mine = data.SPLIT, data.RUN
tell(run(lambda _: mine == (data.SPLIT, data.RUN), [0, 1]))
