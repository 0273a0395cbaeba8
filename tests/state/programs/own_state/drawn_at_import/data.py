import random
import uuid

SPLIT, RUN = random.sample(range(99), 9), uuid.uuid4()
