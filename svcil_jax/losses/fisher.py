"""Sums of squared per-example gradients, at the cost of one backward pass.

For y = xW + b, an example's gradient of W is the outer product of its x and its ∂L/∂y. The sum of
their squares is therefore the matmul (x²)ᵀ·(∂L/∂y)² (Goodfellow, 2015).
"""

import jax
from jax import Array


@jax.custom_vjp
def apply_fisher_affine(x: Array, kernel: Array, bias: Array) -> Array:
    """Apply an affine map whose parameter cotangents are sums of squared per-example gradients.

    The sums are exact if the loss is a sum over the rows and each parameter is used only once.

    Args:
        x: Inputs of shape (batch, inputs). Their gradient is the ordinary one.
        kernel: W, of shape (inputs, outputs).
        bias: b, of shape (outputs,).

    Returns:
        xW + b.
    """
    return x @ kernel + bias


def _affine_fwd(x: Array, kernel: Array, bias: Array) -> tuple[Array, tuple[Array, Array]]:
    return apply_fisher_affine(x, kernel, bias), (x, kernel)


def _affine_bwd(residuals: tuple[Array, Array], grad: Array) -> tuple[Array, Array, Array]:
    x, kernel = residuals
    return grad @ kernel.T, (x * x).T @ (grad * grad), (grad * grad).sum(0)


apply_fisher_affine.defvjp(_affine_fwd, _affine_bwd)
