MODELS, NAMES = {}, []


def register(cls):
    assert cls.__name__ not in MODELS
    MODELS[cls.__name__] = cls
    NAMES.append(cls.__name__)
    return cls
