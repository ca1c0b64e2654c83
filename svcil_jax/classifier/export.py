"""Export of a classifier as one function from pixels to predictions, for JAX or ONNX."""

import json
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL.Image import Resampling

from svcil_jax.classifier.export_file import OUTPUT_NAMES
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.errors import InputError
from svcil_jax.model.labels import Label
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.svm.predict import TiledSvm

type Chain = Sequence[Callable]  # from preprocessed images to their logits and familiarity

_TRACEBACK_LIMIT_OPTION = "jax_traceback_in_locations_limit"
_RESIZE_METHODS = {
    Resampling.BILINEAR: "linear",
    Resampling.BICUBIC: "cubic",
    Resampling.LANCZOS: "lanczos3",
}


def export_jax(
    resize_spec: ResizeSpec, chain: Chain, classes: list[Label], threshold: float = 0
) -> bytes:
    """Serialize a classifier with `jax.export`.

    Args:
        resize_spec: The preprocessing.
        chain: The model's functions.
        classes: Its labels.
        threshold: If positive, an image of lower familiarity gets the label index `len(classes)`,
            where the exported list of labels has a null.

    Returns:
        The content of the file.

    Raises:
        InputError: If JAX lacks the resampling filter.
    """
    classify, input_spec = _build_function(resize_spec, chain, len(classes), threshold)
    # A function compiles for each input shape, so callers can run this small one before it.
    resize = _serialize_function(jax.vmap(partial(resize_to_fixed_size, resize_spec)), input_spec)
    attachments = {"classes": _dump_labels(classes, threshold).encode(), "resize": resize}

    def classify_to_dict(images: Array) -> dict[str, Array]:
        outputs = dict(zip(OUTPUT_NAMES, classify(images), strict=True))
        return outputs | {
            k: jnp.asarray(np.frombuffer(v, np.uint8)) for k, v in attachments.items()
        }

    return _serialize_function(classify_to_dict, input_spec)


def export_onnx(
    resize_spec: ResizeSpec, chain: Chain, classes: list[Label], threshold: float = 0
) -> bytes:
    """Serialize a classifier as ONNX, with the arguments and result of `export_jax`.

    Raises:
        InputError: If the onnx extra is missing, or the converted model gives other outputs.
    """
    try:
        from jax2onnx import to_onnx
        from onnxruntime import InferenceSession, SessionOptions
    except ImportError:
        raise InputError("To write ONNX, install the onnx extra. A .jax file needs none.") from None

    classify, input_spec = _build_function(resize_spec, chain, len(classes), threshold)
    shape = 3, 9, 7, resize_spec.channels
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    _, *expected = _compute_reference(resize_spec, chain, len(classes), images)
    options = SessionOptions()
    options.log_severity_level = 4
    try:
        model = to_onnx(classify, [input_spec], input_names=["images"], output_names=OUTPUT_NAMES)
        model.metadata_props.add(key="classes", value=_dump_labels(classes, threshold))
        content = model.SerializeToString()
        _, *actual = InferenceSession(content, options).run(None, {"images": images})
        for pair in zip(actual, expected, strict=True):  # The converter can be silently wrong.
            np.testing.assert_allclose(*pair, atol=0.05)
    except Exception as error:  # The converter and the runtime have their own exception types.
        cause = str(error).strip().partition("\n")[0]
        message = f"This model does not convert to ONNX ({cause}). Write a .jax file."
        raise InputError(message) from None
    return content


def resize_image(resize_spec: ResizeSpec, image: Array) -> Array:
    """Apply `ResizeSpec.resize_image` to a uint8 `image` whose size is known only at run time."""
    height, width = input_size = [jnp.asarray(side, jnp.int32) for side in image.shape[:2]]
    scaled_size: list[int | Array] = [resize_spec.height, resize_spec.width]
    if resize_spec.cover_size:
        min_height, min_width = resize_spec.cover_size
        is_wide = min_width * height // width < min_height
        scaled_size = [
            jnp.where(is_wide, min_height, min_width * height // width),
            jnp.where(is_wide, min_height * width // height, min_width),
        ]
    pixels, method = image.astype(jnp.float32), _RESIZE_METHODS[Resampling(resize_spec.resample)]
    for axis in 1, 0:  # As in Pillow: horizontally and then vertically, rounding after each.
        margin = jnp.asarray(scaled_size[axis] - resize_spec.shape[axis]) / 2
        start = jnp.round(margin) if resize_spec.round_crop_offset else jnp.floor(margin)
        shape = (*pixels.shape[:axis], resize_spec.shape[axis], *pixels.shape[axis + 1 :])
        scale = (scaled_size[axis] / input_size[axis])[None]
        pixels = jax.image.scale_and_translate(pixels, shape, (axis,), scale, -start[None], method)
        pixels = jnp.floor(pixels + 0.5).clip(0, 255)
    return pixels.astype(jnp.uint8)


def resize_to_fixed_size(resize_spec: ResizeSpec, image: Array) -> Array:
    """Return an image of one fixed size, for which `resize_image` gives the same as for `image`."""
    size, padding = resize_spec.shape[:2], []
    # The center crop removes this border again.
    for margin in np.subtract(resize_spec.cover_size or size, size).tolist():
        start = round(margin / 2) if resize_spec.round_crop_offset else margin // 2
        padding.append((start, margin - start))
    return jnp.pad(resize_image(resize_spec, image), [*padding, (0, 0)])


def _serialize_function(function: Callable, input_spec: jax.ShapeDtypeStruct) -> bytes:
    previous_limit = jax.config.values[_TRACEBACK_LIMIT_OPTION]
    jax.config.update(_TRACEBACK_LIMIT_OPTION, 0)  # Tracebacks would reveal local paths.
    try:
        export = jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])
        return bytes(export(input_spec).serialize())
    finally:
        jax.config.update(_TRACEBACK_LIMIT_OPTION, previous_limit)


def _dump_labels(classes: list[Label], threshold: float) -> str:
    return json.dumps([*classes, None] if threshold > 0 else classes)


def _build_function(
    resize_spec: ResizeSpec, chain: Chain, class_count: int, threshold: float
) -> tuple[Callable[[Array], tuple[Array, ...]], jax.ShapeDtypeStruct]:
    if resize_spec.resample not in _RESIZE_METHODS:
        name = Resampling(resize_spec.resample).name
        raise InputError(f"A backbone that scales by {name} cannot be exported.")
    chain = [_bind_constants(f) if isinstance(f, BatchedFunction) else f for f in chain]

    def classify(images: Array) -> tuple[Array, ...]:
        resized = jax.vmap(partial(resize_image, resize_spec))(images)
        indices, probabilities, familiarity = _apply_chain(chain, class_count, resized)
        if threshold > 0:
            indices = jnp.where(familiarity < threshold, class_count, indices)
        return indices, probabilities, familiarity

    shape = jax.export.symbolic_shape(f"batch, height, width, {resize_spec.channels}")
    return classify, jax.ShapeDtypeStruct(shape, np.uint8)


def _compute_reference(
    resize_spec: ResizeSpec, chain: Chain, class_count: int, images: np.ndarray
) -> tuple[Array, ...]:
    # Compiling the exported function would write the model's arrays to the compilation cache.
    resized = jax.jit(jax.vmap(partial(resize_image, resize_spec)))(images)
    return _apply_chain(chain, class_count, resized)


def _apply_chain(chain: Chain, class_count: int, values: Array) -> tuple[Array, ...]:
    for function in chain:
        values = function(values)
    logits = values[0][:, :class_count]
    return logits.argmax(1), jax.nn.softmax(logits), values[1]


def _bind_constants(batched: BatchedFunction) -> Callable[[Array], object]:
    # A loop over an SVM's tiles would not convert to ONNX.
    arrays = [a.merge_steps() if isinstance(a, TiledSvm) else a for a in batched.arrays]
    arrays = jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)), arrays)  # on no device
    function = partial(batched.function, *batched.static_arguments, *arrays)
    return lambda inputs: batched.select_outputs(function(inputs))
