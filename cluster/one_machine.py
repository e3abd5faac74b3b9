"""A small cluster on this machine, on loopback, until Ctrl-C: python -m cluster.one_machine"""

import signal
import threading
from contextlib import suppress
from typing import Annotated

import typer

from gramsld_ray.engine.local.cluster import start_local_cluster


def main(
    nodes: Annotated[int, typer.Option(min=1, help="Worker nodes.")] = 2,
    cpus: Annotated[int, typer.Option(min=1, help="CPUs per node.")] = 1,
    pretend_gpus: Annotated[int, typer.Option(min=0, help="Simulated GPUs per node.")] = 0,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The job server and dashboard port.")] = 8265,
) -> None:
    with suppress(KeyboardInterrupt), start_local_cluster(port) as cluster:
        for _ in range(nodes):
            cluster.add_node(num_cpus=cpus, num_gpus=pretend_gpus)
        # Replace Ray's SIGTERM handler, which would skip the cleanup.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(f"Ready. Submit jobs to http://127.0.0.1:{port}, or use --address {cluster.address}", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    typer.run(main)
