"""The forms in which a trained model leaves a run. Each is checked before it is kept."""
