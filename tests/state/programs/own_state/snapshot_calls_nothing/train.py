"""A snapshot calls none of the user's functions."""

import isolate
from runner import tell

import parts

parts.load(parts.AUTO)
before = parts.load.cache_info()
isolate.map(lambda _: [parts.load(parts.AUTO), type(parts.lazy).__name__], [0], devices="cpu")
tell([parts.CALLS, parts.load.cache_info() == before, vars(parts.lazy)])
