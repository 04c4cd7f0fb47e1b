"""What a task gives to be exported for other runtimes than TensorFlow."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from official.datasets import images

__all__ = ["Export", "for_encoded_images"]

ENCODED_IMAGES = "image_bytes"  # The name of such an input.


@dataclasses.dataclass(frozen=True)
class Export:
    """A function of the trained weights, with what its users must know.

    Args:
        function: From a batch to a tensor, or to tensors by name. The exported file is checked
            against it.
        input: The batch's type, shape and name.
        preprocessing: What a caller must do to an image first, as JSON.
        tolerance: How far a float may be off, as a part of its output's largest value or of 1.
        model: For Keras: the model to save, which computes `function`.
    """

    function: Callable[[tf.Tensor], Any]
    input: tf.TensorSpec
    preprocessing: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tolerance: float = 1e-4
    model: keras.Model | None = None


def for_encoded_images(
    serve: Callable[[tf.Tensor], Mapping[str, tf.Tensor]],
) -> tuple[Callable[[tf.Tensor], dict[str, tf.Tensor]], list[tf.TensorSpec]]:
    """Makes an endpoint that takes files' bytes, as TensorFlow Serving's clients send them.

    Args:
        serve: From one image, uint8 [height, width, 3], to tensors whose shapes are the same for
            all images.
    """

    @tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
    def serve_file(content: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(serve(images.decode_without_python(content)))

    def serve_bytes(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = serve_file.get_concrete_function().structured_outputs
        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, outputs)
        return tf.map_fn(serve_file, image_bytes, fn_output_signature=specs)

    return serve_bytes, [tf.TensorSpec([None], tf.string, name=ENCODED_IMAGES)]
