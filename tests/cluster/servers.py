"""Real servers on loopback, each with a password and with its telemetry off."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import boto3
import httpx
import psycopg
import redis

HOST, BUCKET, PATIENCE = "127.0.0.1", "watchnext-test", 300
# With characters that a URL, and Feast's own form of a Redis address, would trip over.
SECRETS = {
    "DATABASE_PASSWORD": "pg@hush/7Qx%3",
    "REDIS_PASSWORD": "redis,hush=4Kd#9",
    "AWS_ACCESS_KEY_ID": "hushaccess5Tz",
    "AWS_SECRET_ACCESS_KEY": "hushsecret8Wm",
}
PROGRAMS = {
    "initdb": "Debian's postgresql",
    "redis-server": "Debian's redis-server",
    "weed": "conda-forge's seaweedfs",
    "docker-compose": "conda-forge's docker-compose",
    "promtool": "Debian's prometheus",
}
_FOLDERS = [
    Path(sys.executable).parent,
    Path(__file__).parents[2] / ".tools" / "bin",
    *os.get_exec_path(),
    *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
]
_ports = iter(range(20_000 + os.getpid() % 100 * 100, 32_000))


def program(name):
    return shutil.which(name, path=os.pathsep.join(map(str, _FOLDERS)))


def spare_port():
    """Below the ports that clients are given, so that none takes it while its server restarts."""
    for port in _ports:
        with suppress(OSError), socket.create_server((HOST, port)):
            return port
    raise AssertionError("No port is free.")


def eventually(condition, seconds=PATIENCE, why=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, why()
        time.sleep(0.2)
    return found


class Daemon:
    """A server that is up within a `with` block, and can be crashed and started again."""

    user = None
    crash_signal = signal.SIGKILL

    def __init__(self, folder):
        self.folder, self.port = Path(folder), spare_port()
        self.log, self.url = self.folder / "log", f"http://{HOST}:{self.port}"
        self.environment, self.process = {}, None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.crash()
            raise
        return self

    def __exit__(self, *error):
        self.crash()

    def start(self):
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                list(map(str, self.command)),
                cwd=self.folder,
                env=os.environ | self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                user=self.user,
                start_new_session=True,
            )
        eventually(self._is_up, why=self._tail)

    def crash(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, self.crash_signal)
            self.process.wait()
            self.process = None

    def _tail(self):
        return self.log.read_text(errors="replace")[-4000:]

    def _is_up(self):
        assert self.process.poll() is None, self._tail()
        with suppress(Exception):
            self.probe()
            return True


class Postgres(Daemon):
    crash_signal = signal.SIGQUIT  # no checkpoint, so the next start replays the log

    def __init__(self, folder):
        super().__init__(folder)
        programs, password = Path(program("initdb")).resolve().parent, self.folder / "password"
        password.write_text(SECRETS["DATABASE_PASSWORD"])
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self.user = "nobody"
            shutil.chown(folder, self.user)
            shutil.chown(password, self.user)
        setup = [programs / "initdb", "-D", "data", "-U", "app", f"--pwfile={password}"]
        setup += ["--auth=scram-sha-256", "--no-sync", "--encoding=UTF8", "--locale=C"]
        subprocess.run(setup, user=self.user, cwd=folder, check=True, capture_output=True)
        self.command = [programs / "postgres", "-D", "data", "-h", HOST, "-p", self.port, "-k", ""]

    def address(self, name, password=None, scheme="postgresql"):
        password = password or quote(SECRETS["DATABASE_PASSWORD"], safe="")
        return f"{scheme}://app:{password}@{HOST}:{self.port}/{name}"

    def probe(self):
        psycopg.connect(self.address("postgres"), connect_timeout=5).close()

    def create(self, name):
        with psycopg.connect(self.address("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return name


class Redis(Daemon):
    def __init__(self, folder):
        super().__init__(folder)
        self.command = [program("redis-server"), "--bind", HOST, "--port", self.port]
        self.command += ["--requirepass", SECRETS["REDIS_PASSWORD"], "--databases", 256]
        self.command += ["--appendonly", "yes", "--save", ""]

    def client(self, number=0):
        return redis.Redis(HOST, self.port, number, SECRETS["REDIS_PASSWORD"], retry=None)

    def probe(self):
        with self.client() as client:
            client.dbsize()


class S3(Daemon):
    def __init__(self, folder):
        super().__init__(folder)
        keys = {"accessKey": SECRETS["AWS_ACCESS_KEY_ID"]}
        keys["secretKey"] = SECRETS["AWS_SECRET_ACCESS_KEY"]
        user = {"name": "app", "credentials": [keys], "actions": ["Admin"]}
        (self.folder / "users.json").write_text(json.dumps({"identities": [user]}))
        options = {
            **{"dir": ".", "ip": HOST, "ip.bind": HOST, "master.telemetry": "false"},
            **{"master.volumeSizeLimitMB": 256, "volume.max": 32, "volume.minFreeSpace": 0},
            **{"s3.config": "users.json", "s3.port": self.port, "s3.port.iceberg": 0},
            **{f"{part}.port": spare_port() for part in ("master", "volume", "filer")},
            **{f"{part}.port.grpc": spare_port() for part in ("master", "volume", "filer", "s3")},
        }
        self.command = [program("weed"), "server", "-s3"]
        self.command += [f"-{name}={value}" for name, value in options.items()]

    def client(self):
        keys = {name.lower(): value for name, value in SECRETS.items() if "AWS" in name}
        return boto3.client("s3", "us-east-1", endpoint_url=self.url, **keys)

    def probe(self):
        socket.create_connection((HOST, self.port), 5).close()
        client = self.client()
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=BUCKET)
        client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))


class Mlflow(Daemon):
    def __init__(self, folder, postgres):
        super().__init__(folder)
        database = postgres.address(postgres.create("mlflow"), scheme="postgresql+psycopg")
        self.command = [program("mlflow"), "server", "--host", HOST, "--port", self.port]
        self.command += ["--workers", 1, "--artifacts-destination", f"s3://{BUCKET}/mlflow"]
        self.environment = {
            "MLFLOW_BACKEND_STORE_URI": database,
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }

    def probe(self):
        httpx.get(f"{self.url}/health", trust_env=False).raise_for_status()


class Prefect(Daemon):
    def __init__(self, folder, postgres):
        super().__init__(folder)
        database = postgres.address(postgres.create("prefect"), scheme="postgresql+asyncpg")
        self.url += "/api"
        self.command = [program("prefect"), "server", "start", "--host", HOST, "--port", self.port]
        self.command += ["--no-ui", "--analytics-off"]
        self.environment = {
            "PREFECT_HOME": str(folder),
            "PREFECT_API_URL": self.url,
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": database,
            "PREFECT_SERVER_DATABASE_TIMEOUT": "120",
            "PREFECT_SERVER_DATABASE_CONNECTION_TIMEOUT": "60",
        }

    def probe(self):
        httpx.get(f"{self.url}/ready", trust_env=False).raise_for_status()
