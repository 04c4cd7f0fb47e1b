"""Runs a graph that was traced for one device on shards of the batch, and computes the same.

Every tensor has one of three placements: replicated (whole on each replica), sharded (cut along an
axis), or partial (in parts that add up to it). An op with a rule runs on each shard's pieces. Any
other gets whole inputs, which is slower and never wrong. Shapes stay those of the global batch, so
a mean's divisor is that of one device.

    importing   reads a traced graph, and `shapes` works out its sizes
    splitter    chooses the placements, by `rules`, `control_flow` and `batch_norm`
    stages      cuts the result into functions, with an all-reduce between them: a `Program`
    execution   runs a program on a worker's replicas
"""
