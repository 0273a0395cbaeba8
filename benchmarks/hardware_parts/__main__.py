import importlib
import sys

from . import PARTS

if __name__ == "__main__":
    target, *arguments = next(part.call for part in PARTS if part.name == sys.argv[1]).split()
    module, function = target.split(".")
    getattr(importlib.import_module(f"hardware_parts.{module}"), function)(*arguments)
