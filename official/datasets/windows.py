"""A rectangle of an image's pixels."""

from typing import NamedTuple

import tensorflow as tf

__all__ = ["Window"]


class Window(NamedTuple):
    """A rectangle that lies inside an image."""

    corner: tf.Tensor  # int32 [2]: its top and its left.
    size: tf.Tensor  # int32 [2]: its height and its width.

    @classmethod
    def whole(cls, size: tf.Tensor) -> "Window":
        """Returns the window that covers an image.

        Args:
            size: int32 [2], the image's height and width.
        """
        return cls(corner=tf.zeros([2], tf.int32), size=size)

    def flipped(self, image_size: tf.Tensor, axes: tf.Tensor) -> "Window":
        """Returns where the window lies once its image is flipped.

        Args:
            image_size: int32 [2], the image's height and width.
            axes: bool [2], whether the order of the rows, and of the columns, is reversed.
        """
        return Window(tf.where(axes, image_size - self.corner - self.size, self.corner), self.size)

    def cut(self, pixels: tf.Tensor) -> tf.Tensor:
        """Returns the pixels inside the window.

        Args:
            pixels: [..., height, width, channels].
        """
        top, left = tf.unstack(self.corner, num=2)
        bottom, right = tf.unstack(self.corner + self.size, num=2)
        return pixels[..., top:bottom, left:right, :]
