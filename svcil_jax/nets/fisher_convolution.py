"""The convolutional counterpart of `losses.fisher.apply_fisher_affine`.

A kernel is applied at many positions, so an example's gradient is summed over them before it is
squared. Unlike a dense layer's, the result does not factor into one matmul.
"""

import jax
import jax.numpy as jnp
from jax import Array

from svcil_jax.nets.convolution import convolve


@jax.custom_vjp
def apply_fisher_convolution(x: Array, kernel: Array, bias: Array) -> Array:
    """Apply a convolution with stride 1, whose parameter cotangents are sums of squares.

    The sums of squared per-example gradients are exact if the loss is a sum over the examples and
    each parameter is used by only one layer.

    Args:
        x: Feature maps of shape (height, width, batch, inputs).
        kernel: Weights of shape (size, size, inputs, outputs), with an odd size.
        bias: Of shape (outputs,).

    Returns:
        Feature maps of shape (height, width, batch, outputs).
    """
    return convolve(x, kernel, 1) + bias


def _convolution_fwd(x: Array, kernel: Array, bias: Array) -> tuple[Array, tuple[Array, Array]]:
    return apply_fisher_convolution(x, kernel, bias), (x, kernel)


def _convolution_bwd(residuals: tuple[Array, Array], grad: Array) -> tuple[Array, Array, Array]:
    x, kernel = residuals
    size, (height, width) = len(kernel), x.shape[:2]
    padded = jnp.pad(x, [(size // 2, size // 2)] * 2 + [(0, 0)] * 2)

    def sum_tap_squares(tap: Array) -> Array:
        window = jax.lax.dynamic_slice_in_dim(padded, tap // size, height, 0)
        window = jax.lax.dynamic_slice_in_dim(window, tap % size, width, 1)
        return jnp.square(jnp.einsum("hwni,hwno->nio", window, grad)).sum(0)

    # One tap at a time bounds the memory of the per-example gradients.
    kernel_squares = jax.lax.map(sum_tap_squares, jnp.arange(size * size)).reshape(kernel.shape)
    x_grad = convolve(grad, kernel[::-1, ::-1].mT, 1)
    return x_grad, kernel_squares, jnp.square(grad.sum((0, 1))).sum(0)


apply_fisher_convolution.defvjp(_convolution_fwd, _convolution_bwd)
