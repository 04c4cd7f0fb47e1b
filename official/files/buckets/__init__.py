"""Files in S3 and Google Cloud Storage. Only `official.files` imports this."""
