"""An S3 server, a GCS emulator and a Ray cluster, all on loopback."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil
import pytest
import yaml
from moto.server import ThreadedMotoServer
from pyarrow import fs

from gramsld_ray.engine.connection import WARM_PYTHON_VARIABLE

TESTS_DIRECTORY = Path(__file__).parent
ROOT = TESTS_DIRECTORY.parents[1]
_job_ids = count()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@dataclass(frozen=True)
class S3Store:
    port: int
    secret: str = "not-a-real-secret"

    @property
    def options(self):
        return f"endpoint_override=127.0.0.1:{self.port}&scheme=http&region=us-east-1"

    def format_uri(self, path):
        return f"s3://tester:{self.secret}@bucket/{path}?{self.options}"


@pytest.fixture(scope="package")
def store():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        store = S3Store(find_free_port())
        server = ThreadedMotoServer("127.0.0.1", store.port, verbose=False)
        server.start()
        fs.FileSystem.from_uri(store.format_uri("") + "&allow_bucket_creation=true")[0].create_dir("bucket")
        yield store
        server.stop()


@dataclass(frozen=True)
class GcsStore:
    port: int

    def format_uri(self, path):
        """Anonymous and with an endpoint, so that Google's client contacts no metadata server."""
        options = f"endpoint_override=127.0.0.1:{self.port}&scheme=http&retry_limit_seconds=30"
        return f"gs://anonymous@bucket/{path}?{options}"


@pytest.fixture(scope="package")
def gcs_store(tmp_path_factory):
    command, directory = [sys.executable, TESTS_DIRECTORY / "gcs_emulator.py"], tmp_path_factory.mktemp("gcs")
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE) as emulator:
        try:
            yield GcsStore(int(emulator.stdout.readline()))
        finally:
            emulator.terminate()


@pytest.fixture(params=["store", "gcs_store"], ids=["s3", "gcs"])
def object_store(request):
    return request.getfixturevalue(request.param)


class SubmittedJob:
    """`ray job submit`, as docs/clusters.md documents it."""

    def __init__(self, command, environment, log):
        self.file = log
        with log.open("w") as stream:
            self.process = subprocess.Popen(command, env=environment, cwd=ROOT, stdout=stream, stderr=stream)

    @property
    def log(self):
        return self.file.read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.1)

    def wait_for_success(self):
        return self.process.wait(600) == 0


class ClusterFixture:
    """A cluster that scales up to two nodes with one simulated GPU each; cluster_host.py is its autoscaler."""

    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        inherited = {name: value for name, value in os.environ.items() if not re.match("RAY_|PYTHONPATH", name)}
        self.environment = inherited | {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PYTHONUNBUFFERED": "1"}
        self.host = psutil.Popen(
            [sys.executable, "-m", "tests.cluster.cluster_host", str(self.port)],
            env=self.environment,
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address, self.logs, self.environment[WARM_PYTHON_VARIABLE] = json.loads(self.host.stdout.readline())

    def send_command(self, command):
        print(command, file=self.host.stdin, flush=True)
        assert self.host.stdout.readline() == "done\n"

    def submit(self, command, *arguments, faults=None):
        runtime_env, name = ROOT / "jobs/runtime_env.yaml", f"job-{next(_job_ids)}"
        if faults:
            hook = {"worker_process_setup_hook": "faults.install"}
            hook["env_vars"] = {"FAULTS": str(faults), "PYTHONPATH": str(TESTS_DIRECTORY)}
            content, runtime_env = yaml.safe_load(runtime_env.read_text()) | hook, self.directory / f"{name}.yaml"
            runtime_env.write_text(yaml.safe_dump(content))
        submit = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", f"--runtime-env={runtime_env}"]
        entry = [sys.executable, f"jobs/run_{command}.py", *map(str, arguments)]
        line = [*submit, f"--address=http://127.0.0.1:{self.port}", "--", *entry]
        return SubmittedJob(line, self.environment, self.directory / f"{name}.log")

    def list_processes(self):
        return self.host.children(recursive=True)


@pytest.fixture(scope="module")
def ray_cluster(store, weights, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "tester")
        patch.setenv("AWS_SECRET_ACCESS_KEY", store.secret)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{store.port}")
        ray_cluster = ClusterFixture(tmp_path_factory.mktemp("jobs"))
    yield ray_cluster
    ray_cluster.host.communicate(timeout=120)
