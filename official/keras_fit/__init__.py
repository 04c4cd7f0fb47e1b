"""`api.fit`, `api.evaluate` and `api.predict`: a user's Keras model on our loop.

The user's process keeps the model, the data and the callbacks, and conducts. It makes each batch,
and sends every worker its rows. The workers hold copies of the model, take the steps, and answer
with sums. docs/architecture.md says which file does what.
"""
