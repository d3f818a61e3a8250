"""Matrix products, which dominate the running time of every measure."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from sfda_lightning.runtime.compat import cpu_has_bfloat16

BLOCK_ELEMENTS = {"cpu": 2**21}
_GPU_BLOCK_ELEMENTS = 2**22
_THIN_ROW_COUNT = 16


def uses_convolution_for_matmul(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether products in ``dtype`` are computed as 1 × 1 convolutions, by oneDNN.

    True for float32 on a CPU with bfloat16 support (AVX-512 or later), where
    ``torch.set_float32_matmul_precision`` can make ``matmul`` round to bfloat16. The convolution
    ignores the setting, and on AMD is twice as fast as the bundled BLAS. On other processors the
    setting has no effect, and the BLAS is faster.
    """
    return dtype == torch.float32 and device.type == "cpu" and cpu_has_bfloat16()


def compute_pairwise_inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right.T``, the inner products of all pairs of rows."""
    if not uses_convolution_for_matmul(left.dtype, left.device):
        if left.is_cpu and len(right) < _THIN_ROW_COUNT < len(left):  # faster operand order in BLAS
            return (right @ left.T).T.contiguous()
        return left @ right.T
    inputs = left.contiguous()[None, :, None].permute(0, 3, 1, 2)
    filters = right.contiguous()[:, :, None, None]
    return torch.mkldnn_convolution(inputs, filters, None, (0, 0), (1, 1), (1, 1), 1)[0, :, :, 0].T


def accumulate_outer_products(blocks: Iterable[Tensor], out: Tensor) -> Tensor:
    """Add ``block.T @ block`` to ``out`` for each block, computing one triangle only."""
    strips = _split_columns_into_slices(out)
    for block in blocks:
        # A convolution needs contiguous rows, so copy once here and not once for each strip.
        columns = (
            block.T.contiguous() if uses_convolution_for_matmul(out.dtype, out.device) else block.T
        )
        for strip in strips:
            _add_inner_products_in_place(
                out[strip, : strip.stop], columns[strip], columns[: strip.stop]
            )
    for strip in strips[1:]:
        out[: strip.start, strip] = out[strip, : strip.start].T
    return out


def compute_gram_matrix(rows: Tensor) -> Tensor:
    """Return ``rows @ rows.T``, computing one triangle only."""
    return accumulate_outer_products([rows.T], rows.new_zeros((len(rows), len(rows))))


def multiply_by_triangular_transpose(rows: Tensor, lower: Tensor) -> Tensor:
    """Return ``rows @ lower.T`` for a lower triangular matrix, skipping its zeros."""
    out = rows.new_empty(rows.shape)
    for strip in _split_columns_into_slices(lower):
        if uses_convolution_for_matmul(rows.dtype, rows.device):
            out[:, strip] = compute_pairwise_inner_products(
                rows[:, : strip.stop], lower[strip, : strip.stop]
            )
        else:  # iterate over input strips, so that the BLAS packs each element only once
            tail = slice(strip.start, None)
            out[:, tail].addmm_(rows[:, strip], lower[tail, strip].T, beta=int(strip.start > 0))
    return out


def compute_squared_norms(rows: Tensor) -> Tensor:
    """Return ‖x‖² for each row x, as a column."""
    return torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square_()


def compute_squared_distances(left: Tensor, right: Tensor) -> Tensor:
    """Return ‖a − b‖² for each row a of ``left`` and b of ``right``."""
    # ‖a‖² + ‖b‖² − 2 a·b cancels for nearby rows far from the origin, so use float64.
    dtype = left.dtype
    left, right = left.double(), right.double()
    squares = compute_squared_norms(left) + compute_squared_norms(right).T
    squares -= 2 * compute_pairwise_inner_products(left, right)
    return squares.clamp_(min=0).to(dtype)


def split_rows_into_block_slices(row_count: int, width: int, device: torch.device) -> list[slice]:
    """Split rows into evenly sized blocks that fit in a CPU's cache, or saturate a GPU."""
    max_rows = max(512, BLOCK_ELEMENTS.get(device.type, _GPU_BLOCK_ELEMENTS) // width)
    block_count = max(1, math.ceil(row_count / max_rows))
    step = max(1, math.ceil(row_count / block_count))
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]


def get_blas_row_padding(width: int, dtype: torch.dtype, device: torch.device) -> int:
    """Return the number of unused columns to append to each row for the CPU's BLAS.

    A row stride that is a multiple of 512 bytes maps all rows to the same few cache sets.
    """
    uses_blas = device.type == "cpu" and not uses_convolution_for_matmul(dtype, device)
    return 64 // dtype.itemsize if uses_blas and width * dtype.itemsize % 512 == 0 else 0


def _split_columns_into_slices(square: Tensor) -> list[slice]:
    """Split the columns into strips, so that a product can skip one triangle."""
    width = len(square)
    if not square.is_cpu:
        step = 512
    elif uses_convolution_for_matmul(square.dtype, square.device):
        step = 256 if width > 1024 else 128
    else:
        step = 128 if width > 1024 else 96
    return [slice(start, min(start + step, width)) for start in range(0, width, step)]


def _add_inner_products_in_place(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Add ``left @ right.T`` to ``out``."""
    if uses_convolution_for_matmul(out.dtype, out.device):
        # The convolution copies its second operand, so pass the smaller one there.
        out.add_(compute_pairwise_inner_products(right, left).T)
    else:
        out.addmm_(left, right.T)
