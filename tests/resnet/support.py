"""Three pictures, and records of them."""

import numpy as np
import tensorflow as tf

PIXELS = np.random.RandomState(0).randint(0, 256, (3, 32, 32, 3), np.uint8)


def write_shard(path, image_key, label_key, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for pixels, label in zip(PIXELS, labels, strict=False):
            example = tf.train.Example()
            example.features.feature[image_key].bytes_list.value.append(
                tf.io.encode_png(pixels).numpy()
            )
            example.features.feature[label_key].int64_list.value.append(label)
            writer.write(example.SerializeToString())
