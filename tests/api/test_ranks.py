"""Trials on several GPUs: `gpus_per_trial`, `ranks` and `launch`."""

import os

import pytest

import isolate
from gpusim import MIB, Card
from support import ROOT

EXAMPLE = ROOT / "examples" / "ddp_sweep.py"
STALE = {"RANK": "7", "WORLD_SIZE": "9", "LOCAL_RANK": "7", "MASTER_ADDR": "127.0.0.9", "MASTER_PORT": "1"}


def test_ranks_get_torchruns_variables_and_plain_trials_get_none(script):
    run = script(
        """
        def variables(*_):
            context = isolate.current()
            return dict(os.environ), context.rank, context.world_size
        tell(isolate.launch(variables, ranks=3, devices="cpu"))
        tell(isolate.map(variables, [0], ranks=2, devices="cpu")[0])
        tell(isolate.map(variables, [0], devices="cpu")[0])
        """,
        env=STALE | {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": "old"},
    )
    ranks, mapped, (plain, *neutral) = run.finish()
    for number, (env, rank, size) in enumerate(ranks):
        assert (rank, size) == (number, 3)
        assert env["RANK"] == env["LOCAL_RANK"] == str(number)
        assert env["WORLD_SIZE"] == env["LOCAL_WORLD_SIZE"] == "3"
        assert env["MASTER_ADDR"] == "127.0.0.1" and "TORCHELASTIC_USE_AGENT_STORE" not in env
    ((port, run_id),) = {(env["MASTER_PORT"], env["TORCHELASTIC_RUN_ID"]) for env, _, _ in ranks}
    assert port != "1" and run_id not in ("old", mapped[0]["TORCHELASTIC_RUN_ID"])
    assert mapped[1:] == [0, 2]
    assert neutral == [0, 1] and not [name for name in plain if name in STALE or "TORCHELASTIC" in name]


@pytest.mark.parametrize(
    ("ranks", "options", "kind", "text"),
    [
        (0, {}, ValueError, "ranks must be a whole number"),
        (None, {}, TypeError, "ranks must be a whole number"),
        (2, {"gpus_per_trial": 2}, ValueError, "not both"),
        (2, {"reuse": True}, ValueError, "reuse"),
    ],
)
def test_launch_refuses_wrong_options(ranks, options, kind, text):
    with pytest.raises(kind, match=text):
        isolate.launch(os.getpid, ranks=ranks, **options)


def test_one_failing_rank_ends_the_others_and_a_timeout_shows_them_all(script):
    run = script("""
        import signal, threading

        def wait_as_first():
            threading.Event().wait()

        def wait_as_other():
            threading.Event().wait()

        def rank(fault):
            meet(3, fault)
            if isolate.current().rank == 1 and fault == "raise":
                raise KeyError("the cause")
            if isolate.current().rank == 2 and fault == "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            wait_as_other() if isolate.current().rank else wait_as_first()

        for fault, options in (("raise", {}), ("crash", {}), ("hang", {"trial_timeout": 2})):
            try:
                isolate.launch(rank, fault, ranks=3, devices="cpu", **options)
            except isolate.TrialError as error:
                alive = [file.name for file in Path().glob(f"{fault}.*") if Path("/proc", file.suffix[1:]).exists()]
                tell([type(error).__name__, str(error), repr(error.__cause__), alive])
    """)
    raised, crashed, hung = run.finish()
    assert raised[0] == "TrialFailed" and "(rank 1)" in raised[1] and raised[2] == "KeyError('the cause')"
    assert crashed[0] == "TrialCrashed" and "(rank 2) died of SIGSEGV" in crashed[1]
    assert hung[0] == "TrialTimeout" and all(f"Rank {rank}:" in hung[1] for rank in range(3))
    assert hung[1].count("in wait_as_first") == 1 and hung[1].count("in wait_as_other") == 2
    assert raised[3] == crashed[3] == hung[3] == []


def test_a_group_gets_all_its_gpus_or_none(script, machine):
    run = script(
        """
        def rank(i):
            # With three cards, a second trial could start only one of its ranks.
            meet(2, f"trial{i}")
            running = [f.stem for f in Path().glob("trial*.*") if Path("/proc", f.suffix[1:]).exists()]
            return running, os.environ["CUDA_VISIBLE_DEVICES"]
        tell(isolate.map(rank, range(3), ranks=2))
        for options in ({"ranks": 4}, {"gpus_per_trial": 4}):
            try:
                isolate.map(rank, [0], **options)
            except isolate.DeviceError as error:
                tell(str(error))
        """,
        on=machine([8192] * 3),
    )
    values, *refusals = run.finish()
    assert [running for running, _ in values] == [[f"trial{i}"] * 2 for i in range(3)]
    assert all(len(visible.split(",")) == 2 for _, visible in values)
    assert len(refusals) == 2 and all("needs 4 GPUs on one machine, but 3" in text for text in refusals)


def test_a_launcher_that_reruns_the_script_does_not_start_the_sweep_again(script):
    run = script("""
        import subprocess

        def trial(_):
            with open("trials", "a") as file:
                file.write("x")
            # As Lightning's DDP launcher does for each further rank.
            command = [sys.executable, os.path.abspath(sys.argv[0])]
            subprocess.run(command, env=os.environ | {"LOCAL_RANK": "1"}, check=True)

        tell(str(isolate.map(trial, [0], devices="cpu", on_error="keep")[0]))
        tell(Path("trials").read_text())
    """)
    error, trials = run.finish()
    assert "was not started a second time" in error and "ranks=N" in error
    assert trials == "x"


@pytest.mark.frameworks
def test_torch_groups_reduce_at_once_on_their_own_cards(script, machine):
    gpus = machine([Card(16384, used_mib=15000), 16384, 16384, 16384, 16384])
    run = script(
        """
        import psutil, torch, torch.distributed as dist

        def rank(scale):
            dist.init_process_group("gloo")
            held = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
            total = torch.tensor([scale * (dist.get_rank() + 1.0)])
            dist.all_reduce(total)
            meet(4)
            listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
            mine = [os.getpid(), str(held.device), isolate.device(), torch.cuda.device_count(), listening]
            everyone = [None, None]
            dist.all_gather_object(everyone, mine)
            return total.item(), int(os.environ["MASTER_PORT"]), everyone

        tell(isolate.map(rank, [1, 10], ranks=2))

        def wide(_):
            current = torch.cuda.current_device()
            held = [torch.empty(900 * MIB, dtype=torch.uint8, device=i) for i in range(torch.cuda.device_count())]
            refused = 0
            for tensor in held:
                try:
                    torch.empty_like(tensor)
                except torch.cuda.OutOfMemoryError:
                    refused += 1
            return os.getpid(), len(held), refused, current

        tell(isolate.map(wide, [0], gpus_per_trial=2, memory="1GB")[0])
        """,
        on=gpus,
        env=STALE,
    )
    trials, (wide, seen, refused, current) = run.finish()
    assert [total for total, _, _ in trials] == [3, 30]
    assert trials[0][1] != trials[1][1]
    for _, port, ranks in trials:
        assert [rank[1:4] for rank in ranks] == [["cuda:0", "cuda:0", 2], ["cuda:1", "cuda:1", 2]]
        assert ["127.0.0.1", port] in ranks[0][4]
        assert {address for rank in ranks for address, _ in rank[4]} == {"127.0.0.1"}
    contexts = [context for context in gpus.ledger() if context.pid != wide]
    assert sorted(c.pid for c in contexts) == sorted(rank[0] for _, _, ranks in trials for rank in ranks)
    assert sorted(c.card for c in contexts) == [1, 2, 3, 4]
    assert seen == refused == 2 and current == 0
    assert len({context.card for context in gpus.ledger() if context.pid == wide} - {0}) == 2


@pytest.mark.frameworks
@pytest.mark.slow
def test_torch_ranks_on_the_cpu(script):
    run = script(
        f"""
        import runpy, optuna, torch, torch.distributed as dist

        def reduce(fail):
            dist.init_process_group("gloo")
            if dist.get_rank() == fail:
                raise KeyError("the cause")
            total = torch.tensor([dist.get_rank() + 1])
            dist.all_reduce(total)
            return dist.get_rank(), total.item()

        tell(isolate.launch(reduce, None, ranks=5))
        try:
            isolate.launch(reduce, 1, ranks=3)  # the others raise too, once it has gone
        except isolate.TrialFailed as error:
            tell(error.summary)

        def objective(trial):
            dist.init_process_group("gloo")
            x = trial.suggest_float("x", 0, 1)
            trial.report(trial.number, step=0)
            views = [None, None]
            dist.all_gather_object(views, (x, trial.should_prune()))
            assert views[0] == views[1]
            if views[0][1]:
                raise optuna.TrialPruned
            return x

        study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.5))
        isolate.optimize(study, objective, n_trials=2, ranks=2)
        tell([trial.state.name for trial in study.trials])
        runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
        """,
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    values, cause, states = run.finish()
    assert values == [[rank, 15] for rank in range(5)]
    assert cause == "(rank 1) raised KeyError: 'the cause'"
    assert states == ["COMPLETE", "PRUNED"]
    assert "best: {'lr': 0.1}" in run.stdout


@pytest.mark.frameworks
@pytest.mark.slow
def test_tensorflow_with_ranks_and_with_several_gpus(script, machine):
    gpus = machine([16384] * 3)
    run = script(
        """
        def trial(*_):
            import tensorflow as tf
            devices = tf.config.list_logical_devices("GPU")
            for device in devices:
                with tf.device(device.name):
                    tf.constant([1.0, 2.0])
            return os.getpid(), len(devices)

        tell(isolate.launch(trial, ranks=2, devices=[1, 2], memory="1GB"))
        tell(isolate.map(trial, [0], gpus_per_trial=2, devices=[1, 2], memory="1GB")[0])
        """,
        on=gpus,
    )
    (first, second), wide = run.finish()
    assert [first[1], second[1], wide[1]] == [1, 1, 2]
    expected = [(first[0], 1), (second[0], 2), (wide[0], 1), (wide[0], 2)]
    assert sorted((context.pid, context.card) for context in gpus.ledger()) == sorted(expected)
    assert all(500 * MIB < context.peak_bytes <= (1024 + 500) * MIB for context in gpus.ledger())


@pytest.mark.frameworks
def test_launch_from_a_notebook(tmp_path):
    import nbclient
    import nbformat

    cells = [
        "import isolate, torch, torch.distributed as dist",
        "def total(scale):\n"
        "    dist.init_process_group()\n"
        "    value = torch.tensor([scale * (dist.get_rank() + 1)])\n"
        "    dist.all_reduce(value)\n"
        "    return value.item()",
        "isolate.launch(total, 7, ranks=2, devices='cpu')",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[-1].outputs[-1]["data"]["text/plain"] == "[21, 21]"
