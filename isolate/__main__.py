"""`python -m isolate`."""

from ._entry.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
