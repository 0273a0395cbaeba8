"""A module's new memory map is not wiped by the next trial."""

from runner import run, tell

import store

run(lambda n: store.ROWS.__setitem__(n, n + 1), range(3), n_jobs=1)
tell(store.ROWS.tolist())
