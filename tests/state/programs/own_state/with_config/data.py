from config import PATH

ROWS = open(PATH).read()  # noqa: SIM115
