EPOCHS = 3
table = {"width": 64}


class CFG:
    depth = 1
