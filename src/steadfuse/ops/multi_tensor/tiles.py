"""How many elements a program takes, and with how many threads."""

from typing import NamedTuple


class Tile(NamedTuple):
    block: int  # Elements
    threads: int
    piece: int  # Elements at once, where a block cannot move in vectors


# By pass, and by the bytes of an element in the widest list.
TILES = {
    ("scale", 4): Tile(2048, 64, 1024),
    ("scale", 2): Tile(2048, 128, 1024),
    ("rescale", 4): Tile(4096, 128, 4096),
    ("rescale", 2): Tile(8192, 256, 4096),
    ("measured_scale", 4): Tile(8192, 256, 4096),
    ("measured_scale", 2): Tile(4096, 128, 2048),
    ("axpby", 4): Tile(1024, 128, 512),
    ("axpby", 2): Tile(1024, 64, 512),
    ("squares", 4): Tile(8192, 256, 4096),
    ("squares", 2): Tile(8192, 256, 4096),
    ("largest", 4): Tile(8192, 256, 4096),
    ("largest", 2): Tile(8192, 256, 4096),
    ("adam", 4): Tile(2048, 128, 2048),
    ("adam", 2): Tile(1024, 64, 1024),
    ("lamb_moments", 4): Tile(2048, 256, 1024),
    ("lamb_moments", 2): Tile(2048, 256, 1024),
    ("lamb", 4): Tile(1024, 128, 1024),
    ("lamb", 2): Tile(1024, 64, 512),
    ("sgd", 4): Tile(1024, 128, 1024),
    ("sgd", 2): Tile(1024, 64, 1024),
    ("adagrad", 4): Tile(1024, 128, 1024),
    ("adagrad", 2): Tile(1024, 64, 1024),
    ("novograd", 4): Tile(1024, 128, 1024),
    ("novograd", 2): Tile(2048, 128, 2048),
}
