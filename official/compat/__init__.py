"""The names in stored `.keras` files. A model's folder that was copied from 0.3.0 imports this."""
