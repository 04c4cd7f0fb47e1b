"""A worker reads its own rows of each batch, from its copy of a source of single examples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from official.datasets import hashing
from official.errors import UserError
from official.keras_fit.epochs import Data
from official.keras_fit.source_copies import SourceCopy
from official.keras_fit.source_reader import SourceReader
from official.keras_fit.sources import Source, Span, is_source
from official.keras_fit.tracing import Purpose
from official.splitting.execution import Sharding


def with_copies(data: Mapping[Purpose, Data], deterministic: bool) -> dict[Purpose, Data]:
    """Puts a `SourceCopy` in the place of each source."""
    return {
        purpose: given._replace(
            fields=(SourceCopy(Source(*given.fields), deterministic), None, None)
        )
        if is_source(given.fields[0])
        else given
        for purpose, given in data.items()
    }


def for_workers(data: Mapping[Purpose, Data]) -> dict[str, Any]:
    """What a script tells its own workers: the "sources" for `OwnRows`, and their "lengths"."""
    sources, lengths = {}, {}
    for purpose, given in data.items():
        if isinstance(source := given.fields[0], SourceCopy):
            weights = {int(k): float(v) for k, v in (given.class_weight or {}).items()}
            sources[purpose], lengths[purpose] = (source.packed, weights or None), len(source)
    return {"sources": sources, "lengths": lengths}


class OwnRows:
    """Makes of a span what the command `batch` holds for other data.

    Args:
        sources: From this worker's parent. By purpose, a packed `Source` and its class weights.
        replicas: The ids of this worker's.
        threads: How many examples are read at once.
    """

    def __init__(self, sources: Mapping[str, Any], replicas: Sequence[int], threads: int) -> None:
        self._sources = sources
        self._replicas = replicas
        self._threads = threads
        self._readers: dict[str, SourceReader] = {}
        self._programs: dict[int, tuple[str, Sharding, list[bool], bool]] = {}

    def note_program(self, command: Mapping[str, Any]) -> None:
        sharding = Sharding(**command["sharding"])
        are_whole, hashes_rows = command["are_whole"], command["hashes_rows"]
        self._programs[command["key"]] = command["purpose"], sharding, are_whole, hashes_rows

    def read(self, key: int, span: Span) -> dict[str, Any]:
        """Returns "local_batches", and the "row_hashes" by which a resume knows the data."""
        purpose, sharding, are_whole, hashes_rows = self._programs[key]
        reader = self._reader_for(purpose)
        # A field such as text is not split, and then all rows are needed.
        everything = list(reader.read(span).fields.values()) if any(are_whole) else None

        local_batches: list[list[list[np.ndarray]]] = []
        hashes = [np.empty(0, np.uint64)]
        for replica in self._replicas:
            local_batches.append([])
            has_own_shards = bool(sharding.plan.local_rows(replica))
            for rows in map(sharding.rows_of, sharding.shards_of(replica)):
                if everything is None:
                    own = fields = list(reader.read(span.part(rows)).fields.values())
                else:
                    own = [array[rows] for array in everything]
                    choices = zip(are_whole, everything, own, strict=True)
                    fields = [whole if is_whole else part for is_whole, whole, part in choices]
                local_batches[-1].append(fields)
                if hashes_rows and has_own_shards:
                    hashes.append(hashing.of_rows(own))
        return {"local_batches": local_batches, "row_hashes": np.concatenate(hashes)}

    def _reader_for(self, purpose: str) -> SourceReader:
        if purpose not in self._sources:
            raise UserError(
                "The chief's script has a source of single examples, and this host's has none.",
                advice="Give every script the same data.",
            )
        if purpose not in self._readers:
            packed, class_weight = self._sources[purpose]
            source = Source.unpack(packed)
            self._readers[purpose] = SourceReader(source, class_weight, self._threads)
        return self._readers[purpose]
