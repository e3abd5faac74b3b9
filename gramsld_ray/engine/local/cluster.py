"""A cluster of several nodes on this machine, which takes jobs. Like the embedded Ray, it stays on loopback."""

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gramsld_ray.engine import compat
from gramsld_ray.engine.connection import WARM_PYTHON_VARIABLE, WORKER_ENVIRONMENT
from gramsld_ray.engine.local.embedded import build_loopback_environment, create_private_home, create_ray_directory
from gramsld_ray.engine.local.warm_start import start_fork_server

if TYPE_CHECKING:
    from ray.cluster_utils import Cluster


@contextmanager
def start_local_cluster(port: int, labels: dict[str, str] | None = None) -> Iterator["Cluster"]:
    """Start a head node without CPUs, with its job server at `port`. Add workers with `add_node`.

    The token is Ray's usual one, from RAY_AUTH_TOKEN or ~/.ray/auth_token, which is created if missing.
    """
    with create_ray_directory() as directory, ExitStack() as stack:
        stack.enter_context(compat.override_environment(build_loopback_environment() | {"RAY_TMPDIR": directory}))
        if sys.platform == "linux":
            # Each job uploads a copy of this package.
            command = stack.enter_context(start_fork_server(directory, WORKER_ENVIRONMENT, with_package=False))
            os.environ[WARM_PYTHON_VARIABLE] = command
        from ray.cluster_utils import Cluster

        class SeparateNodes(Cluster):
            def add_node(self, wait: bool = True, **options: Any) -> Any:
                """In a shared directory, each node would overwrite the job's code while other nodes run it."""
                if self.head_node:
                    options["runtime_env_dir_name"] = f"runtime_resources-{uuid.uuid4().hex}"
                return super().add_node(wait, **options)

        # Only the dashboard gets the private HOME: jobs need the real one, for weights and credentials.
        home = create_private_home(Path(directory))
        if "RAY_AUTH_TOKEN" not in os.environ:
            home["RAY_AUTH_TOKEN_PATH"] = os.getenv("RAY_AUTH_TOKEN_PATH", str(Path.home() / ".ray/auth_token"))
        stack.enter_context(compat.override_dashboard_environment(home))
        stack.enter_context(compat.bind_nodes_to_loopback())
        cluster = SeparateNodes()
        stack.callback(cluster.shutdown)
        cluster.add_node(
            num_cpus=0,
            labels=labels,
            include_dashboard=True,
            dashboard_host="127.0.0.1",
            dashboard_port=port,
            dashboard_agent_listen_port=0,
            # On loopback, a failed health check can only mean a dead node.
            **compat.build_head_options(health_check_period_ms=500),
        )
        yield cluster
