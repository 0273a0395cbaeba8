"""Each instance takes the next number."""

from runner import run


class Experiment:
    count = 0

    def __init__(self):
        Experiment.count += 1
        self.number = Experiment.count


run(lambda _: Experiment().number, [0, 1])
