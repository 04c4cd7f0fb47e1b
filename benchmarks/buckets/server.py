"""MinIO on loopback. `make minio` installs it."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import boto3
import botocore.config
import botocore.exceptions

BUCKET = "samestep"
_SECONDS_TO_START = 60


def program() -> str | None:
    return shutil.which("minio", path=Path(sys.prefix, "minio/bin")) or shutil.which("minio")


class Server:
    """It has one bucket. `client` is AWS's own, and so does not depend on Samestep's code."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.key, self.secret = f"key{secrets.token_hex(8)}", secrets.token_hex(16)
        self.client: Any = boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            region_name="us-east-1",
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )

    def environment(self, port: int | None = None) -> dict[str, str]:
        """With these variables, a client asks only this server, or a proxy on `port`."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }

    def upload(self, folder: Path, prefix: str) -> str:
        """Returns the URL of the copy."""

        def put(path: Path) -> None:
            self.write(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, filter(Path.is_file, folder.rglob("*"))))
        return f"s3://{BUCKET}/{prefix}"

    def write(self, key: str, content: bytes) -> None:
        self.client.put_object(Bucket=BUCKET, Key=key, Body=content)

    def read(self, key: str) -> bytes:
        return bytes(self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read())

    def names(self, prefix: str) -> list[str]:
        """Those of the objects below a folder."""
        paginator = self.client.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=BUCKET, Prefix=f"{prefix}/")
        keys = [item["Key"] for page in pages for item in page.get("Contents", ())]
        return [key.removeprefix(f"{prefix}/") for key in keys]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running() -> Iterator[Server]:
    server = Server(free_port())
    environment = {
        "MINIO_ROOT_USER": server.key,
        "MINIO_ROOT_PASSWORD": server.secret,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [str(program()), "server", "--quiet", "--address", f"127.0.0.1:{server.port}"]
        process = subprocess.Popen(
            [*command, f"{folder}/data"],
            env=environment | {"HOME": folder},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            _create_bucket(server)
            yield server
        finally:
            process.kill()
            process.wait()


def _create_bucket(server: Server) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while True:
        try:
            server.client.create_bucket(Bucket=BUCKET)
            return
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
