"""2D convolution in HWNC layout. XLA's is slow on a CPU, so most layers there use matmuls."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from svcil_jax.nets import winograd
from svcil_jax.runtime.devices import get_mesh, is_cpu_backend, round_up_to_bucket

_MIN_BATCH_SIZE, _MIN_CHANNELS = 16, 32
_TO_NHWC, _TO_HWNC, _TO_CHWN = (2, 0, 1, 3), (1, 2, 0, 3), (3, 0, 1, 2)
# On a CPU, XLA is several times slower if it fuses a reshape or a transpose with an adjacent op.
_barrier = jax.lax.optimization_barrier
_convolve_nhwc = partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """Convolve with the fastest implementation for the backend and the shapes.

    Args:
        x: Feature maps of shape (height, width, batch, inputs).
        kernel: Weights of shape (size, size, inputs, outputs), with an odd size.
        stride: The stride along both spatial axes. Every edge is padded by size // 2.

    Returns:
        Feature maps of shape (⌈height / stride⌉, ⌈width / stride⌉, batch, outputs).
    """
    # A symbolic batch size indicates an export, which may run on any backend.
    if not is_cpu_backend() or jax.export.is_symbolic_dim(x.shape[2]):
        return convolve_with_xla(x, kernel, stride)
    if len(kernel) == 1:
        return _barrier(_barrier(x[::stride, ::stride]) @ kernel[0, 0])
    if is_winograd_faster(x, kernel):
        return _barrier(winograd.convolve(_barrier(x), kernel, stride, x.shape[:2]))
    return _convolve_direct(x, kernel, stride)


def convolve_with_xla(x: Array, kernel: Array, stride: int) -> Array:
    """Compute `convolve(x, kernel, stride)` with XLA's convolution and its default gradients."""
    y = _convolve_nhwc(x.transpose(_TO_NHWC), kernel, (stride, stride), _get_padding(kernel))
    return y.transpose(_TO_HWNC)


def is_winograd_faster(x: Array, kernel: Array) -> bool:
    """Test whether Winograd's method is the faster way to convolve `x` with `kernel` on a CPU.

    The cost of its transforms grows with the image size, and its saving with the channel count.
    """
    height, width, batch_size, input_channels = x.shape
    is_wide = input_channels >= _MIN_CHANNELS and kernel.shape[3] >= 2 * max(height, width)
    return len(kernel) == 3 and x.dtype == jnp.float32 and is_wide and batch_size >= _MIN_BATCH_SIZE


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_direct(x: Array, kernel: Array, stride: int) -> Array:
    if stride == 1 and get_mesh().size == 1:  # A batch merged into the width cannot be sharded.
        return _convolve_interleaved(x, kernel)
    y = _convolve_nhwc(_transpose(x, _TO_NHWC), kernel, (stride, stride), _get_padding(kernel))
    return _transpose(y, _TO_HWNC)


def _convolve_interleaved(x: Array, kernel: Array) -> Array:
    """Merge the batch into the width axis and dilate the kernel, which needs no transpose."""
    (height, width, batch_size, _), (size, _, _, channels) = x.shape, kernel.shape
    # XLA has a slow path for few output channels, so several images are merged into the channels.
    max_group_size = round_up_to_bucket(-(-_MIN_CHANNELS // channels)) if channels <= 16 else 1
    group_size = math.gcd(batch_size, max_group_size)
    blocks = jnp.kron(jnp.eye(group_size, dtype=kernel.dtype), kernel)
    dilation, merged = batch_size // group_size, _barrier(x).reshape(1, height, -1, blocks.shape[2])
    padding = [(size // 2 * factor,) * 2 for factor in (1, dilation)]
    y = _convolve_nhwc(merged, _barrier(blocks), (1, 1), padding, rhs_dilation=(1, dilation))
    return _barrier(y.reshape(height, width, batch_size, channels))


def _convolve_fwd(x: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    return _convolve_direct(x, kernel, stride), (x, kernel)


def _convolve_bwd(stride: int, residuals: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """Compute both gradients in NHWC. Autodiff's layouts are ten times slower inside a loop."""
    x, kernel = residuals
    remainders = [(size - 1) % stride for size in x.shape[:2]]
    flipped, dilation = _barrier(kernel[::-1, ::-1].mT), (stride, stride)
    if stride == 1:
        x_grad = _convolve_direct(grad, flipped, 1)
    else:
        nhwc_grad, padding = _transpose(grad, _TO_NHWC), _get_padding(kernel, remainders)
        x_grad = _transpose(_convolve_nhwc(nhwc_grad, flipped, (1, 1), padding, dilation), _TO_HWNC)
    # The input channels act as the batch axis, and `grad` as the kernel.
    x, padding = _transpose(x, _TO_CHWN), _get_padding(kernel, [-size for size in remainders])
    kernel_grad = _convolve_nhwc(x, _barrier(grad), (1, 1), padding, rhs_dilation=dilation)
    return x_grad, _transpose(kernel_grad, _TO_HWNC)


_convolve_direct.defvjp(_convolve_fwd, _convolve_bwd)


def _get_padding(kernel: Array, trailing: Sequence[int] = (0, 0)) -> list[tuple[int, int]]:
    """Return half the kernel size on every edge, plus `trailing` at the end of each axis."""
    return [(len(kernel) // 2, len(kernel) // 2 + extra) for extra in trailing]


def _transpose(x: Array, axes: tuple[int, ...]) -> Array:
    return _barrier(_barrier(x).transpose(axes))
