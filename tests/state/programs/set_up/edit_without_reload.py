"""An edit without a reload changes nothing, as in a loop."""

from pathlib import Path

from runner import run, tell

Path("model.py").write_text("SIZE = 1\ndef size(): return SIZE")
import model

before = run(lambda _: model.size(), [0])
Path("model.py").write_text("SIZE = 22\ndef size(): return SIZE + 1")
tell(before + run(lambda _: model.size(), [0]))
