"""Sweeps on real Ray. Starting a cluster takes seconds, so each test tells several stories on one."""

import os
import sys
import textwrap

import pytest

import ray_sandbox
from gpusim import Machine
from support import PRELUDE, ROOT, Script

pytestmark = [pytest.mark.frameworks, pytest.mark.slow]

EXAMPLE = ROOT / "examples" / "cluster_sweep.py"
HELPERS = """
import signal, subprocess, threading
import psutil, ray, ray_sandbox

def node(name, env={}, **resources):
    return {"env": {"NODE": name, **env}, **resources}

def ours():
    "Return isolate's processes on every node of this cluster."
    found = []
    for process in psutil.process_iter(["cmdline"]):
        line = " ".join(process.info["cmdline"] or ())
        try:
            if "isolate._workers.child" in line or line.startswith(("ray::Actor", "isolate ")):
                if os.readlink(f"/proc/{process.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
                    found.append(process.pid)
        except OSError:
            pass
    return found

def wait_until_all_is_given_back():
    counts = lambda resources: [resources.get(name, 0) for name in ("CPU", "GPU")]
    wait_for(lambda: not ours() and counts(ray.available_resources()) == counts(ray.cluster_resources()), 60)
    wait_for(lambda: not [t for t in threading.enumerate() if t.name.startswith("isolate")], 60)
"""


@pytest.fixture
def confined(tmp_path):
    """Like `script`, for a program that uses Ray."""
    started = []
    with ray_sandbox.environment() as variables:

        def start(code, prefix=()):
            path = tmp_path / "driver.py"
            path.write_text(PRELUDE + HELPERS + textwrap.dedent(code))
            env = {
                name: value for name, value in os.environ.items() if not name.startswith(("CUDA_", "OMP_"))
            }
            env |= variables | {"ISOLATE_STATE_DIR": str(tmp_path / "bookings")}
            command = ray_sandbox.command([*prefix, sys.executable, str(path)])
            started.append(Script(command, tmp_path, env, "driver"))
            return started[-1]

        yield start
        for running in started:
            running.kill()


def test_the_callers_state_reaches_another_node(confined, tmp_path):
    (tmp_path / "config.py").write_text("import os\nEPOCHS, NODE = 1, os.environ.get('NODE')")
    run = confined("""
        import config, numpy, random
        with ray_sandbox.cluster(node("a", num_cpus=1)):
            config.EPOCHS = 50
            numpy.seterr(over="raise")
            os.environ["TOKEN"] = "secret"
            f = lambda _: [config.EPOCHS, config.NODE, numpy.geterr()["over"], os.getenv("TOKEN"), random.random()]
            for cluster in ("ray", None):
                random.seed(0)
                tell(isolate.map(f, [0], cluster=cluster, may_differ="TOKEN")[0])
            isolate.map(abs, [0], cluster="ray")
            try:
                isolate.map(f, [0], cluster="ray")
            except isolate.StateError as error:
                tell(str(error))
    """)
    there, here, refusal = run.finish()
    assert "TOKEN is set on this machine only" in refusal
    assert there == [50, "a", "raise", None, here[-1]]
    assert run.stderr.count("IsolateWarning") == 1 and "TOKEN is set on this machine only" in run.stderr


def test_every_front_door_uses_both_nodes(confined):
    run = confined(f"""
        import numpy as np, optuna

        def where(group):
            meet(2, group)
            return os.environ["NODE"]

        with ray_sandbox.cluster(node("a", num_cpus=1), node("b", num_cpus=1)):
            os.environ.update(KERAS_BACKEND="jax", SECRET="the caller's")
            data = np.arange(5_000_000.0)
            options = dict(env=dict(EXTRA="1"), may_differ="SECRET", cluster="ray")

            def trial(i, data):
                print("hello from", i)
                files = [line.split()[4] for line in open("/proc/self/maps") if "memfd:isolate" in line]
                seen = [os.environ.get(name) for name in ("KERAS_BACKEND", "SECRET", "EXTRA")]
                return where("map"), float(data.sum()), sorted(files), seen

            def fault(crash):
                if crash:
                    os.kill(os.getpid(), signal.SIGSEGV)
                threading.Event().wait()

            results = isolate.map(trial, {{"i": range(5)}}, fixed={{"data": data}}, **options)
            failed = sorted(isolate.imap(fault, [0, 1], trial_timeout=2, cluster="ray"), key=lambda t: t.index)
            tell([results, len({{t.node for t in results.trials}}), [[repr(t.error), str(t.error)] for t in failed]])

            def objective(trial):
                trial.set_user_attr("node", where("study"))
                return trial.suggest_float("x", 0, 1)

            study = optuna.create_study()
            isolate.optimize(study, objective, n_trials=4, cluster="ray")
            tell([[t.user_attrs["node"], t.value == t.params["x"]] for t in study.trials])

            with isolate.Pool(cluster="ray", reuse=True) as pool:
                tell(sorted(pool.map(where, ["pool", "pool"])))
                tell(pool.submit(lambda array: array[::-1], data).result()[0])  # 40 MB each way

            def in_ranks(trial):
                Path(f"x-{{os.environ['RANK']}}").write_text(f"{{trial.suggest_float('x', 0, 1)}} {{where('ranks')}}")
                return 0

            isolate.optimize(optuna.create_study(), in_ranks, n_trials=1, ranks=2, cluster="ray")
            tell([Path(f"x-{{rank}}").read_text() for rank in range(2)])
            wait_until_all_is_given_back()
            subprocess.run([sys.executable, {str(EXAMPLE)!r}], check=True)  # finds the cluster by itself
            wait_until_all_is_given_back()
    """)
    (values, names, (timeout, crash)), study, pool, last, ranks = run.finish()
    assert {node for node, *_ in values} == {"a", "b"} and names == 2
    assert all(
        total == 5_000_000 * 4_999_999 / 2 and seen == ["jax", None, "1"] for _, total, _, seen in values
    )
    # Each node's trials map the same memory files: the data came once.
    assert all(files for _, _, files, _ in values)
    assert len({(node, *files) for node, _, files, _ in values}) == 2
    assert "hello from 3" in run.stdout
    assert timeout[0].startswith("TrialTimeout") and "threading.Event().wait()" in timeout[1]
    assert crash[0].startswith("TrialCrashed") and "SIGSEGV" in crash[1]
    assert {tuple(row) for row in study} == {("a", True), ("b", True)} and len(study) == 4
    assert pool == ["a", "b"] and last == 4_999_999
    assert ranks[0] == ranks[1]  # one suggestion, and one node
    assert "best: {'degree': 11, 'ridge': 0.01}" in run.stdout


def test_nodes_leave_join_and_lack_isolate(confined, tmp_path):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "sitecustomize.py").write_text("import sys; sys.modules['isolate'] = None")
    run = confined("""
        from concurrent.futures import ThreadPoolExecutor

        def trial(i):
            here = os.environ["NODE"]
            Path(f"on-{here}").touch()
            (isolate.current().directory / f"on-{here}").touch()
            if here == "doomed" and Path("first").exists():
                Path("stuck").touch()
                threading.Event().wait()
            if here == "doomed":
                Path("first").touch()
            else:
                wait_for(Path("on-late").exists)
            return i, here

        bare = node("bare", {"PYTHONPATH": os.path.abspath("bare")}, num_cpus=1)
        with ray_sandbox.cluster(node("head", num_cpus=0), bare) as cluster:
            try:
                isolate.map(trial, range(2), cluster="ray")
            except isolate.IsolateError as error:
                tell(str(error))
            doomed = ray_sandbox.add_node(cluster, **node("doomed", num_cpus=1))
            ray_sandbox.add_node(cluster, **node("steady", num_cpus=1))

            with ThreadPoolExecutor() as background:  # Ray adds nodes only on the main thread
                sweep = background.submit(isolate.map, trial, range(6), cluster="ray", directory="runs")
                wait_for(lambda: Path("stuck").exists() and Path("on-steady").exists())
                cluster.remove_node(doomed, allow_graceful=False)
                ray_sandbox.add_node(cluster, **node("late", num_cpus=1))
            tell([[t.value, t.attempts] for t in sweep.result().trials])
            assert all(len(list(t.directory.glob("on-*"))) == t.attempts for t in isolate.load("runs").trials)
            wait_for(lambda: not ours(), 60)
    """)
    refusal, trials = run.finish()
    assert "No node of the Ray cluster can run trials" in refusal and "Install device-isolate" in refusal
    assert [i for (i, _), _ in trials] == list(range(6))
    assert {node for (_, node), _ in trials} == {"doomed", "steady", "late"}
    assert sorted(attempts for _, attempts in trials) == [1, 1, 1, 1, 1, 2]
    assert "is lost" in run.stderr and "is not used: isolate cannot be imported" in run.stderr


def test_gpus_are_held_through_ray_pinned_and_capped(confined, tmp_path):
    # Two machines whose cards have the same UUIDs.
    machines = {name: Machine(tmp_path / name, [8192, 8192]) for name in "ab"}
    envs = {name: m.env({"ISOLATE_STATE_DIR": str(m.directory / "state")}) for name, m in machines.items()}
    run = confined(f"""
        import ctypes
        envs = {envs!r}

        def trial(i, together):
            cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
            assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
            meet(together, f"meet{{together}}")
            return os.environ["NODE"], os.getpid(), isolate.current().memory_limit

        @ray.remote(num_gpus=1, num_cpus=0, resources={{"b": 1}})
        class Other:
            def card(self):
                return int(ray.get_gpu_ids()[0])

        a = node("a", envs["a"], num_cpus=1, num_gpus=2)
        b = node("b", envs["b"], num_cpus=1, num_gpus=2, resources={{"b": 1}})
        with ray_sandbox.cluster(node("head", num_cpus=2), a, b):
            other = Other.remote()
            tell(ray.get(other.card.remote()))
            wait_for(lambda: ray.available_resources().get("GPU") == 3)
            grid = {{"i": range(6), "together": 6}}
            with isolate.Pool(cluster="ray", per_device=2, memory="2GB") as pool:
                tell(list(pool.map(trial, range(6), [6] * 6)))
                wait_for(lambda: "GPU" not in ray.available_resources())
            tell(isolate.launch(lambda: [os.environ["NODE"], isolate.device()], ranks=2, cluster="ray"))
            try:
                isolate.map(trial, grid, cluster="ray", gpus_per_trial=3)
            except isolate.DeviceError as error:
                tell(str(error))
            sizes = lambda _=0: [len(isolate.current().gpus), isolate.current().memory_limit]
            wait_for(lambda: ray.available_resources().get("GPU") == 3)
            with isolate.Pool(cluster="ray", n_jobs=1) as pool:  # it holds one GPU, until a call wants two
                tell([view.submit(sizes).result() for view in (pool, pool.options(gpus_per_trial=2, memory="1GB"))])
            for most in (2, 3):
                try:
                    tell(isolate.map(sizes, [1, most], cluster="ray", gpus_per_trial=int, memory="{{}}GB".format))
                except isolate.DeviceError as error:
                    tell(str(error))
            ray.kill(other)
            wait_until_all_is_given_back()
    """)
    taken, values, ranks, refusal, pooled, mapped, too_wide = run.finish()
    assert pooled == [[1, None], [2, 1 << 30]] and mapped == [[1, 1 << 30], [2, 2 << 30]]
    assert too_wide.startswith("Point 1 (3): A trial needs 3 GPUs")
    assert {limit for _, _, limit in values} == {2 << 30}
    for name, cards in (("a", [0, 0, 1, 1]), ("b", [1 - taken] * 2)):
        ledger = machines[name].ledger()
        trials = {pid for node, pid, _ in values if node == name}
        assert sorted(context.card for context in ledger if context.pid in trials) == cards
        assert {context.card for context in ledger} == set(cards)  # next workers open contexts too
    assert ranks == [["a", "cuda:0"], ["a", "cuda:1"]]
    assert "needs 3 GPUs on one machine" in refusal


def test_other_drivers_wait_are_stopped_and_bring_their_modules(confined, tmp_path):
    (tmp_path / "holder.py").write_text(
        PRELUDE
        + textwrap.dedent("""
            def hold(name):
                Path(name).touch()
                time.sleep(600)
            sweep = isolate.imap(hold, [sys.argv[1]], cluster="ray")
            if sys.argv[1] == "abandoned":
                import threading
                threading.Thread(target=next, args=[sweep], daemon=True).start()
                wait_for(Path("abandoned").exists)
            else:
                next(sweep)
        """)
    )
    (tmp_path / "private").mkdir()
    (tmp_path / "visitor.py").write_text(
        PRELUDE
        + textwrap.dedent("""
            os.chdir("private")
            sys.path.insert(0, os.getcwd())
            Path("layers").mkdir()
            Path("layers/__init__.py").write_text("")
            Path("layers/wide.py").write_text("WIDTH = 7")
            Path("mine.py").write_text(
                "import os\\ndef f(x):\\n from layers import wide\\n return x * wide.WIDTH, os.path.exists(__file__)"
            )
            import mine
            tell([mine.f(6), isolate.map(mine.f, [6], cluster="ray")[0]])
        """)
    )
    run = confined("""
        def start(*command):
            with open(f"{command[-1]}.log", "w") as log:
                return subprocess.Popen(command, stderr=log, env=os.environ | {"RAY_ADDRESS": cluster.address})

        with ray_sandbox.cluster(node("a", num_cpus=1)) as cluster:
            first = start(sys.executable, "holder.py", "first")
            wait_for(Path("first").exists)
            second = start(sys.executable, "holder.py", "second")
            wait_for(lambda: "Waiting for a node with 1 free CPU" in Path("second.log").read_text())
            first.send_signal(signal.SIGINT)
            tell(first.wait(60))
            wait_for(Path("second").exists)
            second.kill()
            second.wait()
            wait_until_all_is_given_back()
            tell(start(sys.executable, "holder.py", "abandoned").wait(120))
            wait_until_all_is_given_back()
            # What the visitor writes in its folder exists for it alone.
            private = 'mount -t tmpfs none private && exec "$0" "$1"'
            tell(start("unshare", "-m", "sh", "-c", private, sys.executable, "visitor.py").wait(120))
            with isolate.Pool(cluster="ray") as pool:
                future = pool.submit(lambda: Path("last").touch() or threading.Event().wait())
                wait_for(Path("last").exists)
                ray.shutdown()
                tell([repr(future.exception(50)), ray.is_initialized()])
    """)
    interrupted, abandoned, (at_home, on_the_node), visitor, (orphan, restarted) = run.finish()
    assert interrupted != 0 and "KeyboardInterrupt" in (tmp_path / "first.log").read_text()
    assert abandoned == visitor == 0
    assert at_home == [42, True] and on_the_node == [42, False]
    assert "lost its node" in orphan and not restarted


def test_trials_save_when_the_caller_is_stopped(confined, tmp_path):
    (tmp_path / "sweep.py").write_text(
        PRELUDE
        + textwrap.dedent("""
        import signal

        def trial(_):
            told = []
            signal.signal(signal.SIGTERM, lambda *_: told.append(1))
            Path("up").touch()
            wait_for(lambda: told)
            time.sleep(4)
            Path("saved").touch()

        isolate.map(trial, [0, 1], directory="runs", cluster="ray")
        """)
    )
    run = confined("""
        with ray_sandbox.cluster(node("a", num_cpus=1)) as cluster:
            caller = subprocess.Popen([sys.executable, "sweep.py"], env=os.environ | {"RAY_ADDRESS": cluster.address})
            wait_for(Path("up").exists)
            caller.terminate()
            tell([caller.wait(60) != 0, Path("saved").exists()])
            tell([[each.outcome for each in t.history] for t in isolate.load("runs").trials])
            wait_until_all_is_given_back()
    """)
    assert run.finish() == [[True, True], [["TrialCancelled"], []]]


def test_without_a_cluster_none_is_started(confined):
    # Ray looks for a cluster in the process table, where other tests' would show.
    run = confined(
        """
        for address in ("", "ray://127.0.0.1:10001"):
            os.environ["RAY_ADDRESS"] = address
            try:
                isolate.map(abs, [1], cluster="ray")
            except isolate.IsolateError as error:
                tell(str(error))
        tell([ray.is_initialized(), len(psutil.Process().children())])
        """,
        prefix=["unshare", "--pid", "--fork", "--mount-proc"],
    )
    missing, client, state = run.finish()
    assert "found no Ray cluster" in missing and "ray start --head" in missing
    assert "Ray Client" in client
    assert state == [False, 0]
