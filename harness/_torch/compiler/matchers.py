"""Recognises the pattern matcher's objects, without the seconds that importing it takes."""

_HOME = "torch._inductor.pattern_matcher"


def is_matcher(value: object) -> bool:
    classes = ((each.__module__, each.__name__) for each in type(value).__mro__)
    return (_HOME, "PatternMatcherPass") in classes


def is_registration(value: object) -> bool:
    home, name = (getattr(value, each, "") for each in ("__module__", "__name__"))
    return home == _HOME and "register" in str(name)
