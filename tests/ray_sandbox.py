"""A Ray cluster that cannot reach beyond this machine, for tests and benchmarks.

Left to its defaults, Ray asks cloud metadata addresses where it runs. So a program that starts it
runs in a network namespace that has only loopback, with a private home that tells Ray not to ask:

    with ray_sandbox.environment() as variables:
        subprocess.run(ray_sandbox.command([sys.executable, "job.py"]), env=os.environ | variables)

and in job.py:

    with ray_sandbox.cluster({"num_cpus": 1}, {"num_cpus": 1}) as cluster:
        ...

Needs Linux, `unshare`, `ip`, and either root or unprivileged user namespaces.
"""

import contextlib
import os
import tempfile
from pathlib import Path

import psutil

_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def environment():
    """Yield the variables to add for `command`. They also make this module importable."""
    # Not TMPDIR: Ray's socket paths must stay under 108 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        yield _SETTINGS | {"HOME": home, "RAY_TMPDIR": home, "RAY_ADDRESS": "", "PYTHONPATH": path}


def command(arguments):
    """Wrap a command line so that it runs with no network but its own loopback. It keeps its pid."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "-n", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *arguments]


def _check_confined():
    # Some kernels give every namespace a few tunnel devices, which are down.
    up = [name for name, stats in psutil.net_if_stats().items() if "up" in stats.flags.split(",")]
    if (
        up != ["lo"]
        or not _SETTINGS.items() <= os.environ.items()
        or not Path.home().joinpath("ray_bootstrap_config.yaml").exists()
    ):
        raise RuntimeError("Ray was not started: run this program through `command`, with `environment`")


def add_node(cluster, env=None, **resources):
    """Start a node, with `env` added to its variables. Returns what `cluster.remove_node` takes."""
    _check_confined()
    before = {name: os.environ.get(name) for name in env or {}}
    os.environ.update(env or {})
    try:
        return cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, **resources)
    finally:
        for name, value in before.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})


@contextlib.contextmanager
def cluster(*nodes, connect=True):
    """Yield a `ray.cluster_utils.Cluster`. Each of `nodes` holds `add_node`'s keywords; the first is the head."""
    _check_confined()
    import ray
    from ray.cluster_utils import Cluster

    started = Cluster()
    try:
        add_node(started, **nodes[0])
        if connect:  # before there are other nodes, since the driver's own cannot be removed
            ray.init(address=started.address, _node_ip_address="127.0.0.1", logging_level="ERROR")
        for node in nodes[1:]:
            add_node(started, **node)
        yield started
    finally:
        ray.shutdown()
        started.shutdown()
