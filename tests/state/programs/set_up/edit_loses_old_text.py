"""A module is edited, and the text that the caller imported is gone."""

from pathlib import Path

from runner import run

Path("model.py").write_text("def size(): return 1")
import model

Path("model.py").write_text("def size(): return 22")
run(lambda _: model.size(), [0])
