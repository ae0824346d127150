"""S3 servers on the loopback address, and an environment in which a client can reach nothing else."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from mindllm.storage.clients import base, open_store, s3
from tests.ports import free_ports

KEY, SECRET = "TESTACCESSKEY", "test-secret-that-no-file-may-hold"
WEED = os.environ.get("MINDLLM_WEED") or shutil.which("weed")
LOOPBACK = "127.0.0.1"


def seaweed(folder, port):
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip([*names, "s3.port.grpc"], (n for n in free_ports(8) if n != port), strict=False))
    flags = ports | {"dir": folder, "ip": LOOPBACK, "ip.bind": LOOPBACK, "master.telemetry": "false"}
    flags |= {"s3": "true", "s3.port": port, "s3.ip.bind": LOOPBACK, "s3.port.iceberg": 0, "s3.config": "keys.json"}
    flags |= {"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock", "volume.max": 1000}
    return [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())]


def moto(_, port):
    return [sys.executable, "-m", "moto.server", "--host", LOOPBACK, "--port", str(port)]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The port of SeaweedFS, or else of moto, which checks no keys."""
    folder, (port,) = tmp_path_factory.mktemp("server"), free_ports(1)
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen((seaweed if WEED else moto)(folder, port), cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        with pytest.MonkeyPatch.context() as patch:
            confine(patch, folder, port)
            while True:
                with suppress(BotoCoreError, ClientError):
                    Bucket(port)
                    break
                assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
                time.sleep(0.2)
        yield port
    finally:
        process.kill()
        process.wait()


def confine(patch, folder, port):
    """Every address that boto3 might use, here or in a child process, is `port` on the loopback address."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "S3_", "OBS_", "MA_", "VC_")) or name.lower().endswith("_proxy"):
            patch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{LOOPBACK}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_CONFIG_FILE": folder / "aws_config",
        "AWS_SHARED_CREDENTIALS_FILE": folder / "aws_credentials",
        "BOTO_CONFIG": folder / "boto",
        "MINDLLM_CACHE": folder / "cache",
    }
    for name, value in settings.items():
        patch.setenv(name, str(value))

    def resolve(host, *arguments, resolve=socket.getaddrinfo, **options):
        if host != LOOPBACK:
            pytest.fail(f"a test asked for {host}")
        return resolve(host, *arguments, **options)

    patch.setattr(socket, "getaddrinfo", resolve)


@pytest.fixture
def confined(monkeypatch, tmp_path):
    """No server yet: the port is held, and refuses connections."""
    with socket.socket() as held:
        held.bind((LOOPBACK, 0))
        confine(monkeypatch, tmp_path, held.getsockname()[1])
        monkeypatch.setattr(s3, "ATTEMPTS", 1)
        monkeypatch.setattr(base, "MAX_PAUSE_SECONDS", 0.01)
        monkeypatch.setattr(base, "ATTEMPTS", 4)
        monkeypatch.setattr(base, "FIRST_CONTACT_ATTEMPTS", 1)
        open_store.cache_clear()
        yield
        open_store.cache_clear()


@pytest.fixture
def bucket(server, confined, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT", f"{LOOPBACK}:{server}")
    monkeypatch.setenv("S3_USE_HTTPS", "0")
    return Bucket(server)


class Bucket:
    """A new bucket, seen through a client that shares no code with mindllm's."""

    def __init__(self, port):
        self.port, self.name = port, f"b{uuid.uuid4().hex[:12]}"
        self.url = f"obs://{self.name}"
        config = Config(
            retries={"mode": "standard", "total_max_attempts": 5}, request_checksum_calculation="when_required"
        )
        self.s3 = boto3.Session(KEY, SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=f"http://{LOOPBACK}:{port}", config=config
        )
        self.s3.create_bucket(Bucket=self.name)
        self.write("first", b"alone")  # SeaweedFS may refuse parallel writes until a bucket has had one.
        self.delete("first")

    def write(self, key, content):
        self.s3.put_object(Bucket=self.name, Key=key, Body=content)

    def read(self, key):
        return self.s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.s3.delete_object(Bucket=self.name, Key=key)

    def names(self, prefix=""):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        found = (entry["Key"] for page in pages for entry in page.get("Contents", ()))
        return sorted(key.removeprefix(prefix) for key in found if not key.endswith("/"))

    def put_folder(self, folder, prefix):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.write(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def get_folder(self, prefix, folder):
        for key in self.names(f"{prefix}/"):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.read(f"{prefix}/{key}"))
        return folder


@contextmanager
def relay(port, monkeypatch):
    """The way to the server, which records each request. `watch` sees them first, and breaks one by returning True."""

    class Handler(BaseRequestHandler):
        def handle(self):
            with socket.create_connection((LOOPBACK, port)) as upstream, suppress(OSError):
                threading.Thread(target=self.answer, args=(upstream,), daemon=True).start()
                while chunk := self.request.recv(1 << 16):
                    if chunk.startswith((b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")):
                        line.requests.append(request := chunk.partition(b" HTTP/")[0].decode())
                        self.asked = request
                        if line.watch(request):
                            break
                    upstream.sendall(chunk)
                upstream.shutdown(socket.SHUT_RDWR)

        def answer(self, upstream):
            with suppress(OSError):
                while chunk := upstream.recv(1 << 16):
                    line.answered.append((self.asked, len(chunk)))
                    self.request.sendall(chunk)
                self.request.shutdown(socket.SHUT_RDWR)

    with ThreadingTCPServer((LOOPBACK, 0), Handler, bind_and_activate=False) as line:
        line.daemon_threads, line.request_queue_size, line.requests, line.watch = True, 128, [], lambda request: False
        line.answered = []  # the request and the size of each piece of an answer
        line.server_bind()
        line.server_activate()
        threading.Thread(target=line.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("S3_ENDPOINT", f"{LOOPBACK}:{line.server_address[1]}")
        yield line
        line.shutdown()


@pytest.fixture
def line(bucket, monkeypatch):
    with relay(bucket.port, monkeypatch) as line:
        yield line
