"""Code that runs outside the caller: the keeper, the template and the workers."""

from isolate._gpu import mps_clients as mps_clients  # any of them may have to end a client of MPS
