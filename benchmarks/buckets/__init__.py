"""Measures training from a bucket, with a real S3 server on loopback."""
