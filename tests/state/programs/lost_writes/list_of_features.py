"""Trials change a list in ways that leave the same for the next one."""

from runner import run, tell

FEATURES, EXTENDED = ["a", "b"], ["a"]


def f(left_out):
    place = FEATURES.index(left_out)
    FEATURES.remove(left_out)
    used = "".join(FEATURES)
    FEATURES.insert(place, left_out)
    if "z" not in EXTENDED:
        EXTENDED.append("z")
    return used + "".join(EXTENDED)


tell(run(f, ["a", "b"]))
