import config


@config.configurable
def width(_):
    return config.query("width")
