"""A U-Net that segments images of any size."""
