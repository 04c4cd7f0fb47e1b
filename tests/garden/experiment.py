"""A Model Garden experiment under HorovodStrategy: `horovodrun -np 2 python -m … FOLDER`."""

import json
import sys
from pathlib import Path

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
import tf_keras
from official.core import exp_factory, train_lib
from official.vision.tasks.image_classification import ImageClassificationTask

from official.utils.misc.distribution_utils import get_distribution_strategy

STEPS = 4


class RandomImages(ImageClassificationTask):
    def build_inputs(self, params, input_context=None):
        size = input_context.get_per_replica_batch_size(params.global_batch_size)
        random = np.random.RandomState(input_context.input_pipeline_id)
        batch = random.rand(size, 32, 32, 3).astype(np.float32), random.randint(0, 10, size)
        return tf.data.Dataset.from_tensors(batch).repeat()

    def build_model(self):
        model = super().build_model()
        self.first_weights = [weight.numpy() for weight in model.trainable_weights]
        return model


def main():
    strategy = get_distribution_strategy("horovod", 0)
    tf_keras.utils.set_random_seed(hvd.rank())  # Only the strategy can make the ranks agree.
    config = exp_factory.get_exp_config("resnet_imagenet")
    model = {"num_classes": 10, "input_size": [32, 32, 3], "backbone": {"resnet": {"model_id": 10}}}
    config.override(
        {
            "runtime": {"enable_xla": False},
            "task": {"model": model, "train_data": {"global_batch_size": 8}},
            "trainer": {"train_steps": STEPS, "steps_per_loop": 2, "summary_interval": 2},
        }
    )
    folder = Path(sys.argv[1], str(hvd.rank()))
    with strategy.scope():
        task = RandomImages(config.task)
    model, _ = train_lib.run_experiment(strategy, task, "train", config, str(folder))
    last = [weight.numpy() for weight in model.trainable_weights]
    np.savez(folder / "weights.npz", *last)
    moved = sum(not np.array_equal(a, b) for a, b in zip(task.first_weights, last, strict=True))
    (folder / "seen.json").write_text(json.dumps([strategy.num_replicas_in_sync, moved]))


if __name__ == "__main__":
    main()
