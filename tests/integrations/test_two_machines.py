"""Real Slurm with the manual's batch scripts, and Ray over a link that is cut. The GPUs are simulated."""

import os
import re
import sys
import textwrap

import pytest

import isolate
import ray_sandbox
import two_machines
from support import PRELUDE, ROOT, Script

pytestmark = pytest.mark.slow

ONE_NODE, SEVERAL_NODES = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)
HELPERS = """
import two_machines

def state(job):
    time.sleep(0.2)
    return n1.run(f"squeue -h -t all -j {job} -o %T")

def ending(job):
    wait_for(lambda: state(job) in ("COMPLETED", "FAILED", "TIMEOUT"), 150)
    return state(job)
"""
EPOCHS = 20
# It saves only when it is told to stop, and takes 3 s for that. In the first job it gets halfway.
TRAINING = f"""
import signal

def train(lr):
    folder, told = isolate.current().directory, []
    signal.signal(signal.SIGTERM, lambda *_: told.append(1))
    checkpoint = folder / "checkpoint"
    for epoch in range(int(checkpoint.read_text()) if checkpoint.exists() else 0, {EPOCHS}):
        if epoch == {EPOCHS // 2} and not Path("saved").exists():
            (folder / "halfway").touch()
            wait_for(lambda: told, 200)
        if told:
            time.sleep(3)
            checkpoint.write_text(str(epoch))
            Path("saved").touch()
            return "stopped"
        with open(folder / "epochs", "a") as epochs:
            print(epoch, file=epochs)
    return os.environ["CUDA_VISIBLE_DEVICES"]

isolate.map(train, {{"lr": range(6)}}, directory="runs")
"""


@pytest.fixture
def on_n1(tmp_path):
    """Run a program there to its end, and return what it has told."""
    started = []
    with ray_sandbox.environment() as variables:

        def run(code, *, on=None, needs=()):
            if reason := two_machines.missing(*needs):
                pytest.skip(reason)
            path = tmp_path / "driver.py"
            path.write_text(PRELUDE + HELPERS + textwrap.dedent(code))
            env = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA_", "OMP_", "SLURM_"))}
            env |= variables
            command = two_machines.command([sys.executable, str(path)])
            started.append(Script(command, tmp_path, on.env(env) if on else env, "driver"))
            return started[-1].finish()

        yield run
        for running in started:
            running.kill()
    for log in [*tmp_path.glob("*.log"), *tmp_path.glob("*/slurm-*.out")]:  # shown if the test has failed
        print(f"--- {log}\n{log.read_text()[-2000:]}")


def write_job(folder, batch_script, program):
    """The batch script stays word for word, so the program takes the place of its example."""
    [example] = re.findall(r"examples/\w+\.py", batch_script)
    (folder / "examples").mkdir(parents=True)
    (folder / example).write_text(PRELUDE + textwrap.dedent(program))
    (folder / "job.sh").write_text(batch_script)


def test_no_epoch_is_lost_to_preemption_or_the_time_limit(on_n1, machine, tmp_path):
    folders = [tmp_path / "preempted", tmp_path / "limited"]
    for folder in folders:
        write_job(folder, ONE_NODE, TRAINING)
    # Side by side, since the shortest limit is a minute.
    told = on_n1(
        """
        n1, n2 = two_machines.connect()
        two_machines.start_slurm(n1, n2)
        limited = n1.run("cd limited; sbatch --parsable -w n2 --time=1 job.sh")
        preempted = n1.run("cd preempted; sbatch --parsable -w n1 job.sh")
        wait_for(lambda: len(list(Path().glob("preempted/runs/*/halfway"))) == 4, 60)
        urgent = n1.run("sbatch --parsable -p high -w n1 --exclusive --wrap true")
        tell([ending(urgent), ending(preempted), "Restarts=1" in n1.run(f"scontrol show job {preempted}")])
        tell([ending(limited), ending(n1.run("cd limited; sbatch --parsable -w n2 job.sh"))])
        n1.assert_confined(), n2.assert_confined()
        """,
        on=machine([8192] * 4),
        needs=two_machines.SLURM,
    )
    assert told == [["COMPLETED", "COMPLETED", True], ["TIMEOUT", "COMPLETED"]]
    for folder in folders:
        trials = isolate.load(folder / "runs").trials
        assert {t.value for t in trials} == set("0123")
        histories = [[attempt.outcome for attempt in t.history] for t in trials]
        assert histories == [["TrialCancelled", "ok"]] * 4 + [["ok"]] * 2
        for trial in trials:
            assert (trial.directory / "epochs").read_text().split() == list(map(str, range(EPOCHS)))


@pytest.mark.frameworks
def test_ray_on_two_nodes_of_a_job(on_n1, machine, tmp_path):
    write_job(
        tmp_path / "job",
        SEVERAL_NODES,
        """
        import socket

        def trial(index):
            Path(f"here.{index}").touch()
            wait_for(lambda: len(list(Path().glob("here.*"))) == 8)
            return socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"], os.getenv("SLURM_PROCID")

        Path("places.json").write_text(json.dumps(sorted(isolate.map(trial, range(8), cluster="ray"))))
        """,
    )
    state, places = on_n1(
        """
        import psutil
        n1, n2 = two_machines.connect()
        two_machines.start_slurm(n1, n2)
        tell(ending(n1.run("cd job; sbatch --parsable --nodes=2 --cpus-per-task=4 job.sh")))
        tell(json.loads(Path("job/places.json").read_text()))
        names = lambda: {process.info["name"] for process in psutil.process_iter(["name"])}
        wait_for(lambda: not names() & {"raylet", "gcs_server"}, 40)
        n1.assert_confined(), n2.assert_confined()
        """,
        on=machine([8192] * 4),
        needs=two_machines.SLURM,
    )
    assert state == "COMPLETED" and places == [[node, gpu, None] for node in ("n1", "n2") for gpu in "0123"]


@pytest.mark.frameworks
def test_a_search_outlives_the_link_to_a_node(on_n1, tmp_path):
    (tmp_path / "model.py").write_text(
        "def loss(size, epoch): return (size if size < 10 else -size) + 1 / epoch"
    )
    listing, trials, best = on_n1("""
        import socket, threading
        import model, numpy, psutil

        os.environ["RAY_AUTH_TOKEN"] = os.urandom(32).hex()
        n1, n2 = two_machines.connect(private=[os.getcwd(), Path.home()])
        tell(n2.run(f"ls {os.getcwd()}"))
        n1.run("ray start --head --num-cpus=1 --include-dashboard=false")
        n2.run("ray start --address=n1:6379 --num-cpus=1 >/dev/null 2>&1")
        os.environ["RAY_ADDRESS"] = "n1:6379"

        def train(size, data):
            assert data.sum() == len(data)
            if size >= 10:  # on n2 for ever, since it does not see that file
                Path("waiting").touch()
                wait_for(Path("cut").exists, 600)
            for epoch in range(1, 8):
                time.sleep(0.05)
                isolate.report(epoch=epoch, loss=model.loss(size, epoch))
            return socket.gethostname()

        def cut(folder=os.getcwd()):
            wait_for(lambda: n2.run(f"ls {folder}/waiting 2>/dev/null || true"))
            n1.assert_confined(), n2.assert_confined()
            n2.run("ip link set wire down")
            Path("cut").touch()

        threading.Thread(target=cut, daemon=True).start()
        options = dict(fixed={"data": numpy.ones(1_000_000)}, directory="runs", cluster="ray")
        results = isolate.map(train, {"size": range(12)}, minimize="loss", prune=True, **options)
        tell([[t.pruned, t.metrics["epoch"], [each.node for each in t.history]] for t in results.trials])
        tell([results.best().params, results.best().value])

        n2.run("ip link set wire up")
        lines = lambda: [" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])]
        wait_for(lambda: not [line for line in lines() if line.startswith("isolate trial")], 100)
    """)
    assert listing == "" and best == [{"size": 11}, "n1"]
    assert all(pruned or epoch == 7 for pruned, epoch, _ in trials)
    assert len({nodes[0] for pruned, epoch, nodes in trials[:10] if pruned and epoch < 7}) == 2
    [(lost, again)] = [nodes for _, _, nodes in trials if len(nodes) > 1]
    assert lost != again
