"""Sizes in bytes, as people read them."""


def format_size(size: float) -> str:
    """In the units that the flags take, which are powers of 1,024."""
    for unit, shift in (("GB", 30), ("MB", 20)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.1f}{unit}"
    return f"{size / 1024:.0f}KB"
