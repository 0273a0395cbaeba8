"""The `isolate` command: run, status and doctor, and the files of points that it reads."""
