"""The layer normalizations that ONNX Runtime's optimizers fuse with a residual sum or an embedding."""

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import get_numpy_dtype, is_integer
from qrun.graph.ir import MICROSOFT
from qrun.kernels.common.arguments import require_broadcast_to
from qrun.kernels.common.dtype_promotion import convert_dtype, to_float
from qrun.kernels.common.quantization import resolve_per_tensor_input
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.nn.normalization import DEFAULT_EPSILON, get_trailing_axes, layer_norm, rms_norm
from qrun.kernels.registry import kernel
from qrun.numerics.quantization import dequantize
from qrun.numerics.shape_ops import broadcast_to
from qrun.numerics.tensor_like import Array, TensorLike

_BERT_EPSILON = 1e-12
"""The default epsilon in the schemas of the Skip and Embed layer normalizations."""


# ONNX Runtime writes this operator into the default domain.
@kernel("SimplifiedLayerNormalization", traceable=True)
@kernel("SimplifiedLayerNormalization", domain=MICROSOFT, traceable=True)
def simplified_layer_normalization(
    x: TensorLike,
    scale: TensorLike,
    /,
    *,
    axis: int = -1,
    epsilon: float = DEFAULT_EPSILON,
    stash_type: int = 1,
) -> tuple[TensorLike, TensorLike]:
    y, inv_std_dev = rms_norm(x, scale, get_trailing_axes(axis, x.ndim), epsilon)
    return convert_dtype(y, scale.dtype), convert_dtype(inv_std_dev, get_numpy_dtype(stash_type))


def _add_residual(x: TensorLike, skip: TensorLike, bias: TensorLike | None) -> TensorLike:
    require_same_type(input=x, skip=skip, bias=bias)
    require_broadcast_to(x.shape, skip=skip, bias=bias)
    residual_sum = to_float(x) + to_float(skip)
    return residual_sum if bias is None else residual_sum + to_float(bias)


@kernel("SkipLayerNormalization", domain=MICROSOFT, traceable=True)
def skip_layer_normalization(
    x: TensorLike,
    skip: TensorLike,
    gamma: TensorLike,
    beta: TensorLike | None = None,
    bias: TensorLike | None = None,
    /,
    *,
    epsilon: float = _BERT_EPSILON,
) -> tuple[TensorLike, ...]:
    residual_sum = _add_residual(x, skip, bias)
    y, mean, inv_std_dev = layer_norm(residual_sum, gamma, beta, get_trailing_axes(-1, x.ndim), epsilon)
    return convert_dtype(y, x.dtype), mean, inv_std_dev, convert_dtype(residual_sum, x.dtype)


@kernel("SkipSimplifiedLayerNormalization", domain=MICROSOFT, traceable=True)
def skip_simplified_layer_normalization(
    x: TensorLike,
    skip: TensorLike,
    gamma: TensorLike,
    bias: TensorLike | None = None,
    /,
    *,
    epsilon: float = _BERT_EPSILON,
) -> tuple[TensorLike, ...]:
    residual_sum = _add_residual(x, skip, bias)
    y, inv_std_dev = rms_norm(residual_sum, gamma, get_trailing_axes(-1, x.ndim), epsilon)
    mean = broadcast_to(np.zeros((), inv_std_dev.dtype), inv_std_dev.shape)
    return convert_dtype(y, x.dtype), mean, inv_std_dev, convert_dtype(residual_sum, x.dtype)


def _gather_rows(table: Array, ids: Array, name: str) -> Array:
    """Return the rows of the embedding `table` at `ids`. `name` identifies `ids` in error messages."""
    if table.ndim != 2 or ids.ndim != 2 or not is_integer(ids.dtype):
        raise KernelError(
            f"{name} is {ids.dtype}{list(ids.shape)}, and its table has shape {list(table.shape)}.",
            "Give integer ids of shape [batch, position], and a table of rank 2.",
        )
    if ids.size and not 0 <= ids.min() <= ids.max() < len(table):
        raise KernelError(
            f"{name} range from {ids.min()} to {ids.max()}, but their table has {len(table)} rows.",
            f"Keep {name} between 0 and {len(table) - 1}.",
        )
    return table[ids]


def _gather_embeddings(
    input_ids: Array,
    segment_ids: Array | None,
    position_ids: Array | None,
    word_table: Array,
    position_table: Array,
    segment_table: Array | None,
) -> list[Array]:
    """Return each token's word embedding, position embedding and, if provided, segment embedding."""
    embeddings = [_gather_rows(word_table, input_ids, "input_ids")]
    if position_ids is None:
        position_ids = np.arange(input_ids.shape[1])[None]
    embeddings.append(_gather_rows(position_table, position_ids, "the positions"))
    if segment_table is not None and segment_ids is not None:
        embeddings.append(_gather_rows(segment_table, segment_ids, "segment_ids"))
    require_broadcast_to(
        embeddings[0].shape, position_embedding=embeddings[1], segment_embedding=embeddings[-1]
    )
    return embeddings


def _compute_mask_index(mask: Array | None, batch_size: int) -> Array:
    """Return the mask_index output: the number of ones in each row of `mask`, or zeros without a mask."""
    return np.zeros(batch_size, np.int32) if mask is None else np.asarray(np.sum(mask == 1, 1, np.int32))


@kernel("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    input_ids: Array,
    segment_ids: Array | None,
    word_table: Array,
    position_table: Array,
    segment_table: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    /,
    *,
    epsilon: float = _BERT_EPSILON,
    mask_index_type: int = 1,
) -> tuple[TensorLike, ...]:
    embeddings = _gather_embeddings(
        input_ids, segment_ids, position_ids, word_table, position_table, segment_table
    )
    embedding_sum = _add_in_order([to_float(embedding) for embedding in embeddings])
    y, _, _ = layer_norm(embedding_sum, gamma, beta, (2,), epsilon)
    return (
        convert_dtype(y, word_table.dtype),
        _compute_mask_index(mask, len(y)),
        convert_dtype(embedding_sum, word_table.dtype),
    )


@kernel("QEmbedLayerNormalization", domain=MICROSOFT)
def qembed_layer_normalization(
    input_ids: Array,
    segment_ids: Array | None,
    word_table: Array,
    position_table: Array,
    segment_table: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None,
    /,
    *parameters: Array,
    epsilon: float = _BERT_EPSILON,
    mask_index_type: int = 1,
) -> tuple[Array, Array]:
    """Run EmbedLayerNormalization on quantized embedding tables, `gamma` and `beta`.

    `parameters` holds five scales, then five zero points, for the inputs from `word_table` to `beta`.
    """
    if len(parameters) != 10:
        raise KernelError(
            f"the node has {8 + len(parameters)} inputs.", "Give it all 5 scales and 5 zero points."
        )

    def dequantize_input(index: int, quantized: Array) -> Array:
        name = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")[index]
        return np.asarray(
            dequantize(*resolve_per_tensor_input(quantized, parameters[index], parameters[5 + index], name))
        )

    # ONNX Runtime sums in index order here, so a cumulative sum reproduces its result bit for bit.
    def compute_mean(x: TensorLike) -> Array:
        return np.cumsum(x, 2)[..., -1:] / np.float32(x.shape[2])

    embeddings = _gather_embeddings(input_ids, segment_ids, None, word_table, position_table, segment_table)
    embedding_sum = _add_in_order([dequantize_input(*entry) for entry in enumerate(embeddings)])
    require_broadcast_to(embedding_sum.shape, gamma=gamma, beta=beta)
    deviation = embedding_sum - compute_mean(embedding_sum)
    variance = compute_mean(deviation * deviation)
    normalized = deviation / np.sqrt(variance + epsilon)
    scaled = normalized * dequantize_input(3, gamma)
    y = scaled + dequantize_input(4, beta)
    return y, _compute_mask_index(mask, len(y))


def _add_in_order(terms: list[TensorLike]) -> TensorLike:
    partial_sum = terms[0]
    for term in terms[1:]:
        partial_sum = partial_sum + term
    return partial_sum
