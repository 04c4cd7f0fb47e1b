"""DETR: object detection as the prediction of a set (Carion et al. 2020)."""
