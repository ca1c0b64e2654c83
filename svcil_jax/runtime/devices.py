"""The data-parallel device mesh, sharding over it, and padding to static shapes."""

from functools import cache, partial

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy._core._multiarray_umath import __cpu_features__

from svcil_jax.runtime import cluster

# Without this option, the order of a GPU's reductions varies and runs are not reproducible.
# It also disables autotuning.
jit = partial(jax.jit, compiler_options={"xla_gpu_deterministic_ops": True})


def get_mesh() -> Mesh:
    """Return the mesh of all devices, ordered by process, with the single axis "batch"."""
    return _build_mesh(cluster.get_process_count() > 1)


@cache
def _build_mesh(is_distributed: bool) -> Mesh:
    devices = jax.devices() if is_distributed else jax.local_devices()
    ordered = np.array(sorted(devices, key=lambda device: device.process_index))
    return Mesh(ordered, ("batch",), axis_types=(AxisType.Auto,))


def is_cpu_backend() -> bool:
    """Return whether JAX's default backend is the CPU."""
    return jax.default_backend() == "cpu"


def is_gpu_backend() -> bool:
    """Return whether JAX's default backend is a GPU, the only one that `jit`'s option affects."""
    return jax.default_backend() == "gpu"


def supports_bfloat16() -> bool:
    """Return whether the hardware has bfloat16 instructions. Emulation is slower than float32."""
    return not is_cpu_backend() or __cpu_features__.get("AVX512BF16", False)


def describe_devices() -> str:
    """Return the count and kind of the devices, as in "4 x cpu"."""
    return f"{get_mesh().size} x {get_mesh().devices[0].device_kind}"


def replicate[Tree](tree: Tree) -> Tree:
    """Copy `tree`, which must be equal in all processes, to every device."""
    return _put_on_mesh(tree, PartitionSpec())


def get_local_batch_slice(batch_size: int) -> slice:
    """Return this process's rows of a batch. The device count must divide `batch_size`."""
    mesh = get_mesh()
    start, shard_size = list(mesh.devices).index(mesh.local_devices[0]), batch_size // mesh.size
    return slice(start * shard_size, (start + len(mesh.local_devices)) * shard_size)


def shard_batch[Tree](tree: Tree, axis: int = 0) -> Tree:
    """Shard a batch over the mesh.

    Args:
        tree: Host arrays with this process's rows, as `get_local_batch_slice` selects them.
        axis: The batch axis of each array.

    Returns:
        The tree of global arrays.
    """
    return _put_on_mesh(tree, PartitionSpec(*[None] * axis, "batch"))


def constrain_replicated[Tree](tree: Tree) -> Tree:
    """Constrain `tree` to be replicated within a jitted function, so every process can read it."""
    if get_mesh().size == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(get_mesh(), PartitionSpec()))


def _put_on_mesh[Tree](tree: Tree, spec: PartitionSpec) -> Tree:
    sharding = NamedSharding(get_mesh(), spec)
    if cluster.get_process_count() == 1:
        return jax.device_put(tree, sharding)

    def put_leaf(leaf: jax.Array) -> jax.Array:
        if getattr(leaf, "sharding", None) == sharding:
            return leaf
        return jax.make_array_from_process_local_data(sharding, np.asarray(leaf))

    return jax.tree.map(put_leaf, tree)


def round_up_to_device_count(size: int) -> int:
    """Round `size` up to a multiple of the number of devices."""
    return round_up(size, get_mesh().size)


def round_up(size: int, multiple: int) -> int:
    """Round `size` up to a multiple of `multiple`."""
    return -(-size // multiple) * multiple


def round_up_to_bucket(size: int, buckets_per_doubling: int = 1) -> int:
    """Round a dimension up to one of a few sizes, to limit recompilation.

    Args:
        size: The required size.
        buckets_per_doubling: The number of evenly spaced sizes from one power of two to the next.

    Returns:
        The smallest bucket size that is at least `size`.
    """
    power_of_two = 1 << max(size - 1, 1).bit_length()
    return round_up(size, max(power_of_two // (2 * buckets_per_doubling), 1))


def pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Append zero rows to `array` up to `row_count`. Return `array` itself if none are needed."""
    if len(array) == row_count:
        return array
    padding = np.zeros((row_count - len(array), *array.shape[1:]), array.dtype)
    return np.concatenate([array, padding])
