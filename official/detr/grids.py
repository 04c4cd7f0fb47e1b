"""Feature maps of a padded batch.

A grid is a feature map of [images, height, width, channels], whose cells lie `stride` pixels apart.
Each image fills the top left of its grid, and the rest is padding.
"""

import tensorflow as tf

from official.arithmetic import ceil_div


def sizes_of(images: tf.Tensor) -> tf.Tensor:
    """Returns the height and width of each image in a batch without padding, as [images, 2]."""
    shape = tf.shape(images)
    return tf.repeat(shape[None, 1:3], repeats=shape[0], axis=0)


def unpadded_sizes(sizes: tf.Tensor, stride: int) -> tf.Tensor:
    """Counts the rows and columns of cells that each image fills.

    Args:
        sizes: [..., 2], heights and widths in pixels, without padding.
        stride: The pixels from one cell to the next.

    Returns:
        [..., 2], heights and widths in cells. A cell that is partly on the image counts.
    """
    return ceil_div(sizes, stride)


def valid_cells(grid: tf.Tensor, sizes: tf.Tensor, stride: int) -> tf.Tensor:
    """Marks the cells that are not padding.

    Args:
        grid: [images, height, width, ...]. Only its shape and dtype are used.
        sizes: [images, 2], heights and widths in pixels, without padding.
        stride: The pixels from one cell to the next.

    Returns:
        [images, height, width, 1] in the grid's dtype: 1 on each image, and 0 on its padding.
    """
    grid_shape = tf.shape(grid)
    cell_counts = unpadded_sizes(sizes, stride)
    valid_rows = tf.sequence_mask(cell_counts[:, 0], maxlen=grid_shape[1], dtype=grid.dtype)
    valid_columns = tf.sequence_mask(cell_counts[:, 1], maxlen=grid_shape[2], dtype=grid.dtype)
    return valid_rows[:, :, None, None] * valid_columns[:, None, :, None]


def gather_cells(grid: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Takes cells from each image's grid.

    Args:
        grid: [images, height, width, channels].
        indices: [images, cells], each as row * width + column.

    Returns:
        [images, cells, channels].
    """
    # With `batch_dims`, the gradient would work out its shapes on a GPU, and wait to read them.
    shape = tf.shape(grid)
    first_cells = tf.range(shape[0])[:, None] * (shape[1] * shape[2])
    all_cells = tf.reshape(grid, [-1, grid.shape[-1]])
    return tf.gather(all_cells, first_cells + indices)
