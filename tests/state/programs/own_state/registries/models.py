import registry


@registry.register
class A:
    pass
