import registry


@registry.register
class C:
    pass
