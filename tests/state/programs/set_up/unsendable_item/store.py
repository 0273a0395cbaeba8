ITEMS = []


def count(_):
    return len(ITEMS)
