"""The `Decoder` class, which runs a language model on new tokens and keeps its key-value cache."""

import functools
import operator

import numpy as np
import numpy.typing as npt

from qrun.decoding import rewrites
from qrun.decoding.signature import LOGITS, read_signature
from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.memory.alignment import allocate_aligned
from qrun.numerics.tensor_like import Array
from qrun.onnx_io.load import ModelSource
from qrun.session import Session

_MIN_CAPACITY = 256
_BUFFER_ALIGNMENT_BYTES = 64
"""A cache line, so that no vector load spans two."""


class Decoder:
    """Runs a decoder-only language model, as onnxruntime-genai or Optimum exports it, on a growing sequence.

    The arguments are those of `Session`. A decoder holds the state of one sequence, or of one batch of
    sequences of equal length, so it is not thread-safe. Raises ModelError if the model is not a decoder.
    """

    def __init__(
        self,
        model: ModelSource | Graph,
        backend: str = "native",
        threads: int | None = None,
        arithmetic: str = "exact",
        fuse: bool = True,
    ) -> None:
        self._source = Session(model, backend, threads, arithmetic, fuse)
        self.graph = self._source.graph
        self._signature = read_signature(self.graph)
        # The rewrites follow the passes, so that they cannot change how a layer is lowered.
        prompt_graph = rewrites.build_prompt_graph(self._source.prepared, self._signature)
        self._prompt_session = self._source.derive_session(prompt_graph, "prompt")
        self._buffers: dict[str, Array] = {}
        self._token_ids = np.empty((1, 0), np.int64)

    @functools.cached_property
    def _extension_session(self) -> Session:
        graph = rewrites.build_extension_graph(self._source.prepared, self._signature)
        return self._source.derive_session(graph, "extension")

    @property
    def length(self) -> int:
        """The number of tokens in the sequence."""
        return self._token_ids.shape[1]

    def truncate(self, length: int) -> None:
        """Keep only the first `length` tokens. This takes constant time."""
        if not 0 <= operator.index(length) <= self.length:
            raise InputError(
                f"length is {length}, but the sequence has {self.length} tokens.",
                f"Pass a length from 0 to {self.length}.",
            )
        self._token_ids = self._token_ids[:, :length]
        if not length:
            self._buffers = {}

    def reset(self) -> None:
        """Start a new sequence, and free the cache."""
        self.truncate(0)

    def append_tokens(self, token_ids: npt.ArrayLike, *, all_positions: bool = False) -> Array:
        """Append `token_ids` to the sequence, and return the logits for the token that follows them.

        `token_ids` is [token] or [batch, token], and the result is [vocabulary] or [batch, vocabulary]. With
        `all_positions`, it has a token axis before the last one. After an error, the sequence is unchanged.
        """
        ids = self._validate_token_ids(token_ids)
        batch = np.atleast_2d(ids)
        original_length = self.length
        try:
            parts = [self._run_tokens(part, all_positions) for part in self._split_tokens(batch)]
        except BaseException:
            self.truncate(original_length)
            raise
        if all_positions:
            logits = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        else:
            logits = parts[-1][:, -1]
        return logits if ids.ndim == 2 else logits[0]

    def _validate_token_ids(self, token_ids: npt.ArrayLike) -> Array:
        remedy = "Pass one or more integers, as [token] or as [batch, token] with equal lengths."
        try:
            ids = np.asarray(token_ids)
        except ValueError:
            raise InputError("token_ids has sequences of different lengths.", remedy) from None
        if ids.ndim not in (1, 2) or not ids.size or ids.dtype.kind not in "iu":
            raise InputError(f"token_ids is {ids.dtype} of shape {list(ids.shape)}.", remedy)
        ids = ids.astype(np.int64)
        if ids.min() < 0:  # Gather would count it from the end of the vocabulary.
            raise InputError(f"token_ids contains {ids.min()}.", "Pass IDs of the model's vocabulary.")
        batch_size = len(np.atleast_2d(ids))
        if self.length and batch_size != len(self._token_ids):
            raise InputError(
                f"token_ids has {batch_size} sequences, but the cache has {len(self._token_ids)}.",
                "Keep the batch size, or call reset() first.",
            )
        return ids

    def _split_tokens(self, token_ids: Array) -> list[Array]:
        """Return the parts of `token_ids` for consecutive runs of the model."""
        signature = self._signature
        # The cached branch of a merged decoder is traced with one token, and may lack a causal mask.
        takes_one_token = (signature.token_ids.shape or ())[-1:] == (1,) or (
            signature.is_merged and self.length > 0
        )
        return np.split(token_ids, token_ids.shape[1], axis=1) if takes_one_token else [token_ids]

    def _run_tokens(self, token_ids: Array, all_positions: bool) -> Array:
        """Run the model once, and return the logits [batch, token or 1, vocabulary] of `token_ids`."""
        token_count = token_ids.shape[1]
        sequence = np.hstack([self._token_ids, token_ids]) if self.length else token_ids
        output = LOGITS if all_positions and token_count > 1 else rewrites.LAST_LOGITS
        if self._buffers:
            logits = self._extend_cache(token_ids, output)
        else:  # A model without a cache reads the entire sequence in each run.
            logits = self._run_prompt(sequence, output)[:, -token_count:]
        self._token_ids = sequence
        return logits

    def _run_prompt(self, token_ids: Array, output: str) -> Array:
        """Return the tensor `output` for the first tokens, whose cache outputs become the buffers."""
        caches = self._signature.caches
        feeds = self._signature.make_feeds(token_ids, 0)
        for cache in caches:
            if (past := cache.make_empty_past(len(token_ids))) is not None:
                feeds[cache.past.name] = past
        results = self._prompt_session.run(feeds, [output, *(cache.present_name for cache in caches)])
        self._buffers = {rewrites.get_buffer_name(x.past.name): results[x.present_name] for x in caches}
        return results[output]

    def _extend_cache(self, token_ids: Array, output: str) -> Array:
        """Return the tensor `output` for `token_ids`, and write their keys and values to the buffers."""
        required_length = self.length + token_ids.shape[1]
        for name, buffer in self._buffers.items():
            # A trace assumes that equal sizes stay equal, so the capacity always exceeds the length.
            if buffer.shape[-2] <= required_length:
                capacity = max(_MIN_CAPACITY, 2 * required_length)
                self._buffers[name] = _reallocate_buffer(buffer[..., : self.length, :], capacity)
        feeds = self._signature.make_feeds(token_ids, self.length) | self._buffers
        feeds[rewrites.PAST_POSITIONS] = np.ones(self.length, np.bool_)
        return self._extension_session.run(feeds, [output, rewrites.CACHE_WRITTEN])[output]


def _reallocate_buffer(past: Array, capacity: int) -> Array:
    """Return a C-contiguous buffer of `capacity` positions that begins with those of `past`."""
    length = past.shape[-2]
    memory = allocate_aligned(past.nbytes // length * capacity, _BUFFER_ALIGNMENT_BYTES)
    buffer = memory.view(past.dtype).reshape(*past.shape[:-2], capacity, past.shape[-1])
    buffer[..., :length, :] = past
    return buffer
