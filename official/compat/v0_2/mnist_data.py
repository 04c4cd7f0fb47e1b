"""What has moved from `official.mnist.data` to `official.mnist.preprocessing`."""

from official.mnist.preprocessing import prepare

__all__ = ["prepare"]
