import os


def my_rank():
    return int(os.environ.get("RANK", -1))


RANK, PID = my_rank(), os.getpid()
if RANK == 0:  # noqa: SIM108
    ROLE = "leader"
else:
    ROLE = "follower"


class Settings:
    def __init__(self):
        self.rank, self.lr = RANK, 1
        self.steps = 1


settings, table = Settings(), {"rank": RANK, "lr": 1}
FORCED = os.environ.get("WORLD_SIZE")
