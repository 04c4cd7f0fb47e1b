"""Adapters for names of 0.2.0: `unet_masks.py` serves `official.unet.masks`, and so on."""
