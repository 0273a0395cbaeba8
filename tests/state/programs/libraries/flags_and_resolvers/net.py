from absl import flags

WIDTH = flags.DEFINE_integer("width", 1, "")


def width():
    return WIDTH.value
