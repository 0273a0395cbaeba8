"""A registry that the user's modules fill need not be sent."""

from runner import run, tell

import config
import net

config.parse_config("width", 7)
tell(run(net.width, [0]))
