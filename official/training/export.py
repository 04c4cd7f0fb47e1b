"""The forms in which a `Serving` goes into an exported file."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from official.datasets import images

__all__ = ["for_encoded_images"]


@dataclasses.dataclass(frozen=True)
class Export:
    """The part of a `Serving` that ONNX, LiteRT or Keras gets.

    Args:
        function: From a batch to tensors by name.
        input: The batch's type, shape and name.
        model: For Keras: the model to save, which computes `function`.
    """

    function: Callable[[tf.Tensor], Any]
    input: tf.TensorSpec
    model: keras.Model | None = None


def for_encoded_images(
    serve: Callable[[tf.Tensor], Mapping[str, tf.Tensor]],
    pixel_range: Sequence[float] | None = None,
) -> tuple[Callable[[tf.Tensor], dict[str, tf.Tensor]], list[tf.TensorSpec]]:
    """Makes an endpoint that takes files' bytes, as TensorFlow Serving's clients send them.

    Args:
        serve: From one image, uint8 [height, width, 3], to tensors whose shapes are the same for
            all images.
        pixel_range: Black and white in images of 16 bits, if the run has trained on such.
    """

    @tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
    def serve_file(content: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(serve(images.decode_without_python(content, pixel_range)))

    def serve_bytes(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = serve_file.get_concrete_function().structured_outputs
        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, outputs)
        return tf.map_fn(serve_file, image_bytes, fn_output_signature=specs)

    return serve_bytes, [tf.TensorSpec([None], tf.string, name="image_bytes")]
