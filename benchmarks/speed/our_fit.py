"""`api.fit`, on the very model, data and callback that the peer Keras gets."""

import keras

from official import api

from .cases import FOREVER, Case
from .peers import keras_fit


def main() -> None:
    case = Case.of_this_process()
    model, optimizer = keras_fit.model_and_optimizer(case, keras)
    keras_fit.compile_model(model, optimizer, keras)
    api.fit(
        model,
        keras_fit.endless_batches(model, case.batch_size),
        steps_per_epoch=10**9,
        callbacks=[keras_fit.ticking(case, keras, is_chief=True)],
        verbose=0,
        distribution_strategy=case.strategy,
        num_workers=case.processes,
        num_gpus=case.replicas if case.strategy == "mirrored" else int(case.on_gpu),
        peer_timeout=FOREVER,  # A frozen worker is not lost.
    )


if __name__ == "__main__":
    main()
