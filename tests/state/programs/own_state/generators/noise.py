import random

free, fixed = random.Random(), random.Random(0)
