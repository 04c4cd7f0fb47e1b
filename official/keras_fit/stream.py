"""The batches of one purpose, and how each is cut up for the replicas."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.arithmetic import ceil_div
from official.command import tuning
from official.datasets import order
from official.datasets.order import Plan
from official.datasets.source import Rows
from official.keras_fit import examination
from official.keras_fit.batches import Epochs, GlobalBatch
from official.keras_fit.examination import Purpose
from official.keras_fit.settings import FitSettings
from official.keras_fit.tally import Tally
from official.training import stock_layers

log = logging.getLogger(__name__)

_REPLICAS_TO_SERVE = 8  # Random layers alone need no smaller micro-batches than would serve these.


class Stream:
    """Examines the model on the first batch of `epochs`.

    Attributes:
        form: What the workers' graph must be traced for. It only ever widens. It has the shape and
            dtype of the "fields", the "micro_batch_size", and the most "micro_batches".
    """

    def __init__(self, model: keras.Model, purpose: Purpose, epochs: Epochs) -> None:
        self.purpose = purpose
        self.epochs = epochs
        self.treatment, self.output_nest = examination.examine(model, purpose, epochs.first)
        training = purpose == "train"
        has_scores = purpose != "predict"
        self.tally = (
            Tally(model, self.treatment, self.output_nest, training) if has_scores else None
        )
        self.form: dict[str, Any] = {"fields": {}, "micro_batch_size": 0, "micro_batches": 0}
        self._is_whole = False
        self._keeps_places = False

    def fixed_micro_batch_size(self) -> int | None:
        """The default in every layout, if the size decides more than rounding."""
        treatment, size = self.treatment, self.epochs.first.size
        if treatment.whole_batch_because:
            return size
        if treatment.has_batch_norm:
            return min(size, stock_layers.BATCH_NORM_GROUP)
        if treatment.is_random:
            return min(size, max(stock_layers.BATCH_NORM_GROUP, ceil_div(size, _REPLICAS_TO_SERVE)))
        return None

    def plan(self, settings: FitSettings, num_replicas: int, on_gpu: bool) -> Plan:
        size = settings.micro_batch_size or self.fixed_micro_batch_size()
        batch_size = self.epochs.first.size
        self._is_whole = bool(self.treatment.whole_batch_because and size and size >= batch_size)
        # The order of adding gives each replica certain micro-batches, however short the batch.
        self._keeps_places = settings.deterministic and self.purpose == "train"
        settings = dataclasses.replace(settings, batch_size=batch_size, micro_batch_size=size)
        if self._keeps_places and not size:
            size = tuning.deterministic_micro_batch_size(settings)
            settings = dataclasses.replace(settings, micro_batch_size=size)
        return tuning.make_plan(settings, num_replicas, on_gpu)

    def cut(self, batch: GlobalBatch, plan: Plan, seed: int, number: int) -> list[list[Rows]]:
        """Returns each replica's share: in one piece to train, and else in micro-batches.

        Args:
            batch: A global batch.
            plan: That of the first batch.
            seed: With `number`, it decides what random layers draw.
            number: That of the step.
        """
        ids = np.arange(batch.size)
        fields = batch.fields | {
            "id": ids,
            "key": order.example_keys(seed, number, ids),
            "batch_size": np.full(batch.size, batch.size, np.float32),
        }
        size = plan.micro_batch_size
        if self._is_whole:
            size = max(size, batch.size, self.form["micro_batch_size"])
        plan = Plan(batch.size, size, plan.num_replicas)
        self._widen(fields, plan)
        if self._keeps_places:
            plan = Plan(self.form["micro_batches"] * size, size, plan.num_replicas)
        shares = [plan.share(replica, batch.size) for replica in range(plan.num_replicas)]

        def pieces(share: range) -> Iterator[slice]:
            if self.purpose == "train":
                yield slice(share.start, share.stop)
            else:
                yield from (slice(start, start + size) for start in share[::size])

        return [
            [{name: array[rows] for name, array in fields.items()} for rows in pieces(share)]
            for share in shares
        ]

    def _widen(self, fields: Rows, plan: Plan) -> None:
        specs = {}
        for name, array in fields.items():
            shape = [None, *array.shape[1:]]
            known, dtype = self.form["fields"].get(name) or (shape, tf.as_dtype(array.dtype).name)
            specs[name] = [
                [a if a == b else None for a, b in zip(known, shape, strict=True)],
                dtype,
            ]
        is_same_size = self.form["micro_batch_size"] == plan.micro_batch_size
        most = max(self.form["micro_batches"] if is_same_size else 0, plan.num_micro_batches)
        self.form = {
            "fields": specs,
            "micro_batch_size": plan.micro_batch_size,
            "micro_batches": most if self.purpose == "train" else 0,
        }
