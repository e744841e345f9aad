"""What a language model's `generate` needs beside the graph."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Decoding:
    start: int  # the token that the decoder of an encoder-decoder begins with
    pad: int  # fills a row that has ended
    ends: tuple[int, ...]
    left_out: tuple[str, ...] = ()  # the source's settings for generating that a port lacks
