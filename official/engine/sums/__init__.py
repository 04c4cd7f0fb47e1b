"""How micro-batches and replicas add up to the global batch, whatever the layout."""
