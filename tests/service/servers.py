"""Real Redis, PostgreSQL and S3 servers on the loopback interface, and remote workers that use them."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
import psycopg
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from app.local_service import MINIMAL_SETTINGS, build_environment
from tests.service.support import wait_until
from workers.broker import wait_for_broker
from workers.processes import ProcessGroup, build_module_command

DISCARD_OUTPUT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
S3_KEY, S3_SECRET = "test-access-key", "test-secret-key"


def find_executable(name):
    debian_directories = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *debian_directories])) or pytest.skip(
        f"{name} is not installed: .ci/run shows how to get it"
    )


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def make_s3_environment(port):
    """Return explicit credentials and an endpoint, and no config files, so that boto3 contacts no other host."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": S3_KEY,
        "AWS_SECRET_ACCESS_KEY": S3_SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def configure_s3(monkeypatch, environment):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


class Server:
    """A process that can be killed, and restarted with the same command."""

    def __init__(self, group, command, **options):
        self._start = lambda: group.start(command, **options)
        self.process = self._start()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def start(self):
        self.process = self._start()


class Broker(Server):
    def __init__(self, group, directory):
        [port] = find_free_ports(1)
        self.url = f"redis://:test-password@127.0.0.1:{port}/0"
        flags = ["--bind", "127.0.0.1", "--port", str(port), "--requirepass", "test-password", "--save", ""]
        super().__init__(group, [find_executable("redis-server"), *flags], cwd=directory, **DISCARD_OUTPUT)
        wait_for_broker(self.url)


class Postgres(Server):
    def __init__(self, group, directory):
        [port] = find_free_ports(1)
        self._url = f"postgresql://seqaudit@127.0.0.1:{port}"
        user_options = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses to run as root
        if user_options:
            shutil.chown(directory, **user_options)
        initdb_flags = ["--no-sync", "--auth=trust", "--username=seqaudit", "--encoding=UTF8"]
        initdb = [find_executable("initdb"), *initdb_flags, "data"]
        subprocess.run(initdb, check=True, cwd=directory, stdout=subprocess.DEVNULL, **user_options)
        flags = ["-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        super().__init__(group, [find_executable("postgres"), *flags], cwd=directory, **DISCARD_OUTPUT, **user_options)

    def stop(self):
        self.process.send_signal(signal.SIGINT)  # fast shutdown: disconnects clients and frees shared memory
        self.process.wait()

    def create_database(self):
        def try_create_database():
            with suppress(psycopg.OperationalError), psycopg.connect(f"{self._url}/postgres", autocommit=True) as admin:
                return admin.execute(f"CREATE DATABASE {name}")

        name = f"test_{secrets.token_hex(4)}"
        wait_until(try_create_database)
        return f"{self._url}/{name}"


class S3(Server):
    BUCKET = "seqaudit"

    def __init__(self, group, directory):
        names = [
            f"{component}.port{suffix}" for component in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
        ]
        options = dict(zip(names, find_free_ports(len(names)), strict=True)) | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": ".",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 20,
            "volume.minFreeSpace": "50MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        identity = {"name": "test", "credentials": [{"accessKey": S3_KEY, "secretKey": S3_SECRET}]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
        command = [find_executable("weed"), "server", *(f"-{name}={value}" for name, value in options.items())]
        super().__init__(group, command, cwd=directory, **DISCARD_OUTPUT)
        self.environment = make_s3_environment(options["s3.port"])

    def connect(self):
        """Create the client and the bucket. Call it after `environment` is applied."""

        def try_put_object():
            with suppress(BotoCoreError, ClientError):
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket=self.BUCKET)
                return self.client.put_object(Bucket=self.BUCKET, Key="unrelated-object", Body=b"file")

        self.client = boto3.Session().client("s3", config=Config(retries={"total_max_attempts": 1}))
        wait_until(try_put_object)

    def list_keys(self, prefix):
        objects = self.client.list_objects_v2(Bucket=self.BUCKET, Prefix=prefix).get("Contents", ())
        return {entry["Key"].rpartition("/")[2] for entry in objects}


class Cluster:
    def __init__(self, group, create_directory):
        self.s3 = S3(group, create_directory())
        self.postgres = Postgres(group, create_directory())
        self.broker = Broker(group, create_directory())

    def create_settings(self):
        """Return service settings with a new database and a new storage prefix."""
        return {
            "redis_url": self.broker.url,
            "database_url": self.postgres.create_database(),
            "storage_url": f"s3://{S3.BUCKET}/{secrets.token_hex(4)}",
        }


@contextmanager
def run_cluster():
    with ExitStack() as stack, ProcessGroup() as group, pytest.MonkeyPatch.context() as monkeypatch:
        # Not under pytest's tmp_path, which the PostgreSQL user cannot access.
        cluster = Cluster(group, lambda: Path(stack.enter_context(tempfile.TemporaryDirectory())))
        try:
            configure_s3(monkeypatch, cluster.s3.environment)
            cluster.s3.connect()
            yield cluster
        finally:
            cluster.postgres.stop()


def start_remote_worker(group, directory, queues, log=None, **settings):
    """Start `seqaudit worker` with a private data directory."""
    command = build_module_command("seqaudit", "worker", *(f"--queue={queue}" for queue in queues))
    environment = build_environment(data_dir=str(directory), **MINIMAL_SETTINGS | settings)
    return Server(group, command, env=environment, stdout=subprocess.DEVNULL, stderr=log)
