import logging
import os
import shutil
import tempfile

OUT = os.environ["WAYS"]
shutil.rmtree(OUT, ignore_errors=True)
os.makedirs(OUT)
with tempfile.TemporaryDirectory(dir=OUT) as scratch:
    open(f"{scratch}/own", "w").close()
TABLE = open(f"{OUT}/table", "w", buffering=1)  # noqa: SIM115
TABLE.write("head\n")
LOG = logging.getLogger("fit")
LOG.addHandler(logging.FileHandler(f"{OUT}/log", "w"))
