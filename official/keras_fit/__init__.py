"""`api.fit`, `api.evaluate` and `api.predict`: a Keras model's own steps, on every strategy.

The user's process is the driver. It keeps the model, the data and the callbacks, and traces each
step as one device would run it. On one device it runs that graph itself. Otherwise it splits the
graph, and sends the workers that, the variables' values, and their rows of each batch.
docs/architecture.md says which file does what.
"""
