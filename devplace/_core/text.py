"""Users' text, such as the name of a function or a file, made safe to show."""


def printable(text: str) -> str:
    """The text with whatever a terminal would obey spelled out, as `\\x1b` is in Python."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
