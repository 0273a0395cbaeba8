"""The environment variables that decide which GPUs a process sees. isolate sets them for each trial."""

import re

VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
PINNING = (VISIBLE, ORDER)
# A line of a shell script or of Python that sets the first to anything but itself.
CHOSEN_IN_TEXT = re.compile(
    rb"""^[^#\n\0]*(?:^|[ \t;]|\[["'])CUDA_VISIBLE_DEVICES(?:["']\] *= *|=)["']?[\d$](?!\{?CUDA_)""",
    re.MULTILINE,
)
