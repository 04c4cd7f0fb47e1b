"""`audit=True`: the record that `official.verify` compares, written by the driver."""

from pathlib import Path
from typing import Any

import keras
import numpy as np

from official.engine.observers.audit import AuditFile, examples_in
from official.engine.tracing import keras_layers
from official.internals import keras_hooks
from official.keras_fit import sharding
from official.keras_fit.batches import GlobalBatch
from official.keras_fit.settings import FitSettings
from official.keras_fit.tracing import Result
from official.outputs import console


class Audit:
    def __init__(self, model: keras.Model, settings: FitSettings) -> None:
        self._model = model
        self._file = AuditFile(Path(str(settings.model_dir)))
        dtypes = {layer.compute_dtype for layer in keras_hooks.all_layers(model)}
        self._file.begin(
            batch_size=settings.batch_size,
            micro_batch_size=sharding.fixed_shard_size(settings, settings.batch_size),
            group_size=1,
            dtype="fp16" if dtypes & {"float16", "bfloat16"} else "fp32",
            portable=settings.portable,
            micro_batch_is_fixed=keras_layers.has_batch_norm(model),  # It would take groups.
            has_modes=False,
        )

    def add(self, number: int, batch: GlobalBatch, logs: dict[str, Any], result: Result) -> None:
        """The model must have the weights of this step."""
        examples = examples_in(batch.read().fields | {"id": np.arange(batch.size)})
        figures = {"examples": batch.size, **console.scalars(logs)}
        self._file.add_step(number, list(examples), figures, False, self._model)
        if number == 1 and result.gradients:
            self._file.add_gradient(result.gradients)
