"""A split graph, as workers get it. Tensors are known by numbers."""

import dataclasses

import msgspec


@dataclasses.dataclass(frozen=True)
class Message:
    """A vector that each shard has, and whose sum the later stages need."""

    part: int
    total: int
    length: int | None  # None if it varies.


@dataclasses.dataclass(frozen=True)
class Stage:
    """A function that runs once on each replica, or once for each shard.

    Attributes:
        dtypes: Those of the outputs, by name.
        messages: They are all-reduced after it.
        read_only: The places of those inputs that are handles, and stay unchanged.
        has_state: It reads or writes variables, or checks something.
        is_compiled: With XLA.
    """

    function: str
    on_shards: bool
    inputs: list[int]
    outputs: list[int]
    dtypes: list[str]
    messages: list[Message]
    read_only: list[int]
    has_state: bool
    is_compiled: bool


@dataclasses.dataclass(frozen=True)
class Program:
    """It serves any shards of a batch of one size.

    Attributes:
        functions: Serialized `FunctionDef`s.
        inputs: Those of the traced graph.
        shard: The input that `pieces` describes.
        outputs: Those of the traced graph.
        in_rows: Those inputs and outputs of which a shard has its rows. The others are whole.
    """

    functions: list[bytes]
    stages: list[Stage]
    inputs: list[int]
    shard: int
    outputs: list[int]
    in_rows: list[int]

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, content: bytes) -> "Program":
        return msgspec.msgpack.decode(content, type=cls)
