import random
import types

same = {"stages": [{"opt": {"lr": 0}}]}
drawn = types.SimpleNamespace(layers=[[[random.random()]]])
