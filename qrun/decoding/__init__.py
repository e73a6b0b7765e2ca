"""Incremental decoding with a language model, on a key-value cache that is updated in place."""

from qrun.decoding.decoder import Decoder

__all__ = ["Decoder"]
