"""The sizes of tiles, which Triton needs as powers of two."""


def width(size: int, least: int = 16) -> int:
    """The narrowest tile that holds `size` elements."""
    return max(least, 1 << (size - 1).bit_length())


def tile_count(size: int, tile: int) -> int:
    return -(-size // tile)
