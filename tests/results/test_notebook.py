"""Notebooks, under a real kernel."""

import ast
import contextlib
import html
import os
import re
import tempfile
import textwrap
import uuid
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

from isolate._text import printable
from support import PRELUDE, ROOT, is_alive, wait_for

pytestmark = pytest.mark.frameworks

TOUR = ROOT / "examples" / "tour.ipynb"


class Kernel:
    """Talks to a kernel as a front end does, and files each message under the cell that it belongs to."""

    def __init__(self, manager, folder, env):
        self.manager, self._mark = manager, uuid.uuid4().hex
        manager.start_kernel(cwd=str(folder), env=env | {"ISOLATE_TEST_MARK": self._mark})
        self.connect()

    def connect(self):
        self._messages = defaultdict(list)  # a new client numbers its messages from the start again
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        self.run(PRELUDE)

    def start(self, code):
        return self.client.execute(textwrap.dedent(code), stop_on_error=False)

    def wait(self, condition):
        while not condition():
            message = self.client.get_iopub_msg(timeout=120)
            self._messages[message["parent_header"].get("msg_id")].append(message)

    def finish(self, cell):
        """Wait for the cell, and return the name of its error, if any."""
        self.wait(lambda: {"execution_state": "idle"} in self.contents(cell, "status"))
        return "".join(error["ename"] for error in self.contents(cell, "error"))

    def run(self, code):
        cell = self.start(code)
        assert not self.finish(cell), "\n".join(self.contents(cell, "error")[0]["traceback"])
        return cell

    def value(self, code):
        return ast.literal_eval(self.contents(self.run(code), "execute_result")[0]["data"]["text/plain"])

    def contents(self, cell, *kinds):
        return [message["content"] for message in self._messages[cell] if message["msg_type"] in kinds]

    def text(self, cell):
        return "".join(content["text"] for content in self.contents(cell, "stream"))

    def view(self, cell):
        views = self.contents(cell, "display_data", "update_display_data")
        return views[-1]["data"]["text/html"] if views else ""

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("ISOLATE_TEST_MARK") == self._mark:
                    found.append(process.pid)
        return found


@pytest.fixture
def manager(tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    with tempfile.TemporaryDirectory() as sockets:  # tmp_path is too long for a socket's name
        manager = KernelManager(transport="ipc", ip=f"{sockets}/kernel")
        yield manager
        if manager.has_kernel:
            manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(manager, tmp_path, machine):
    """A kernel on a machine with two simulated GPUs."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    kernel = Kernel(manager, tmp_path, machine([16384, 16384]).env(env))
    yield kernel
    kernel.client.stop_channels()


@pytest.fixture
def execute(manager, tmp_path):
    """Run a notebook, or a list of cells, with nbclient. Returns its code cells."""
    import nbformat
    from nbclient import NotebookClient

    def run(source):
        if isinstance(source, Path):
            notebook = nbformat.read(source, 4)
        else:
            notebook = nbformat.v4.new_notebook()
            notebook.cells = [nbformat.v4.new_code_cell(textwrap.dedent(cell)) for cell in source]
        client = NotebookClient(notebook, km=manager, timeout=240, resources={"metadata": {"path": tmp_path}})
        client.execute(cleanup_kc=True)
        return [cell for cell in notebook.cells if cell.cell_type == "code"]

    return run


def text_of(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def test_the_tour_runs(execute):
    assert '"output_type"' not in TOUR.read_text(), "the tour is stored without output"
    data = [output.get("data", {}) for cell in execute(TOUR) for output in cell.outputs]
    assert any("image/png" in item for item in data)
    assert any("<table" in item.get("text/html", "") for item in data)


def test_everything_a_cell_can_define_reaches_the_trial(execute):
    cells = execute(
        [
            """
            import dataclasses, enum, functools, logging, sys
            import isolate, tensorflow as tf
            logging.basicConfig(level=logging.INFO, format="log: %(message)s", force=True)
            log, err, SCALE = logging.getLogger("notebook"), sys.stderr, 10
            class Color(enum.Enum):
                RED = 1
            @dataclasses.dataclass
            class Score:
                color: Color
                points: int
                def scaled(self): return self.points * SCALE
            """,
            """
            @functools.lru_cache
            def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
            @tf.function
            def double(x): return 2 * x
            def helper(n): return int(double(tf.constant(fib(n))))
            assert helper(5) == 10
            """,
            """
            def trial(n):
                log.info("logged %d", n)
                print("to stderr", file=err)
                return Score(Color.RED, helper(n))
            [score] = isolate.map(trial, [10])
            assert type(score) is Score and score.color is Color.RED and score.scaled() == 1100
            """,
            """
            SCALE = 100
            assert score.scaled() == Score(Color.RED, 110).scaled() == 11000
            """,
            """
            def fit(epochs):
                model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
                model.compile("sgd", "mse")
                model.fit(tf.ones((90, 2)), tf.ones(90), batch_size=3, epochs=epochs, validation_split=1 / 3)
            isolate.map(fit, [2]);
            """,
        ]
    )
    assert "[0] log: logged 10\n[0] to stderr\n" in text_of(cells[2])
    bars = "".join(output.text for output in cells[4].outputs if output.get("name") == "stdout")
    assert re.fullmatch(r"(\[0\] Epoch \d/2\n\[0\] 20/20 ━+ .* val_loss: \S+\n){2}", bars)


def test_a_lock_or_a_file_from_another_cell_is_named(execute, tmp_path):
    cells = execute(
        [
            """
            import threading, isolate
            open("notes", "w").write("precious")
            lock, notes = threading.Lock(), open("notes", "r+")
            """,
            """
            def locked(x): return open("ran", "w"), lock
            def noted(x): return open("ran", "w"), notes.write("lost")
            for fn in (locked, noted):
                try: isolate.map(fn, [1])
                except isolate.SerializationError as error: print(error)
            """,
        ]
    )
    assert re.findall("Path: (.*)", text_of(cells[1])) == [
        "locked() -> global lock",
        "noted() -> global notes",
    ]
    assert (tmp_path / "notes").read_text() == "precious"
    assert not (tmp_path / "ran").exists()


def test_bars_bytes_markup_and_a_gigabyte_of_output(execute):
    cells = execute(
        [
            "import os, resource, sys, isolate, tqdm",
            """
            def odd(x):
                for _ in tqdm.tqdm(range(500), mininterval=0, miniters=1, file=sys.stdout): pass
                os.write(1, b"\\xff\\xfe <b>[red]\\x1b[2J\\n")
            isolate.map(odd, [0]);
            """,
            """
            def flood(x):
                block = [b"x" * 127 + b"\\n", b"y" * 128, b"z" * 127 + b"\\r", b""][x] * 8192
                for _ in range(342): sys.stdout.buffer.write(block)
                print("\\nthe end of", x)
                return x
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            assert isolate.map(flood, range(4), n_jobs=1) == [0, 1, 2, 3]
            grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
            assert grown < (200 << 20 if sys.platform == "darwin" else 200 << 10), grown
            """,
            "isolate.map(lambda x: print('x' * 200_000), range(15));",
        ]
    )
    assert cells[1].outputs[0].output_type == "display_data"  # the view, above the output
    bar, odd = text_of(cells[1]).splitlines()
    assert "500/500" in bar
    assert odd == "[0] \ufffd\ufffd <b>[red]"
    flood = text_of(cells[2])
    assert len(flood) < 1 << 20
    assert (
        "Trial 0 has printed 256 KiB; the rest is not shown here. directory= or log_dir= keeps all of it."
        in flood
    )
    assert "[3] the end of 3\n" in flood
    assert len(text_of(cells[3])) < 2.1 * (1 << 20)
    assert text_of(cells[3]).count("further output is not shown") == 1


def test_each_call_sees_the_latest_cells_and_reloaded_modules(kernel, tmp_path):
    module = tmp_path / "model.py"
    module.write_text("class Net:\n    def size(self): return 1\n")
    kernel.run("%load_ext autoreload\n%autoreload 2\nfrom model import Net")
    kernel.run("net, K = Net(), 1\ndef helper(): return 'a'\nclass Box: n = 1")
    kernel.run("def f(x): return helper(), Box.n, K, net.size(), Net().size()")
    kernel.run("pool = isolate.Pool(reuse=True, n_jobs=1)")
    assert kernel.value("isolate.map(f, [0]) + [pool.submit(f, 0).result()]") == [("a", 1, 1, 1, 1)] * 2
    kernel.run("K = 2\ndef helper(): return 'b'\nclass Box: n = 2")
    assert kernel.value("isolate.map(f, [0]) + [pool.submit(f, 0).result()]") == [("b", 2, 2, 1, 1)] * 2
    kernel.run("pool.shutdown()")
    module.write_text("class Net:\n    def size(self): return 2\n")
    os.utime(module, (module.stat().st_mtime + 5,) * 2)
    assert kernel.value("isolate.map(f, [0])") == [("b", 2, 2, 2, 2)]
    assert kernel.value("isinstance(isolate.map(lambda x: Net(), [0])[0], Net)")
    kernel.run("def bad(x):\n    return 1 / x  # from a cell")
    assert "1 / x  # from a cell" in kernel.value("str(isolate.map(bad, [0], on_error='keep')[0])")


def test_the_view_is_updated_in_place_and_shows_markup_as_text(kernel, tmp_path):
    tag = "<img src=x onerror=alert(1)>"
    cell = kernel.start(f"""
        def f(n, tag):
            if n == 0: raise ValueError(tag)
            isolate.report(**{{tag: tag, "loss": 0.25}})
            print(tag)
            wait_for(Path("go").exists)
            return tag
        isolate.map(f, {{"n": range(3), "tag": {tag!r}}}, on_error="keep")
    """)
    kernel.wait(lambda: kernel.view(cell).count("loss=0.25") == 2 and kernel.text(cell).count("\n") == 4)
    view = kernel.view(cell)
    assert "<img" not in view
    shown = html.unescape(re.sub("<.*?>", "", view))
    assert "0 of 3 done, 1 failed, 2 running" in shown
    assert f"n=2, tag={tag!r}" in shown
    card = r".* of 16.0 GiB, 0% busy +trial \d"
    assert re.search(rf"GPU 0 {card} .*{re.escape(tag)}.*GPU 1 {card}", shown)
    assert f"raised ValueError: {tag}" in kernel.text(cell)
    (tmp_path / "go").touch()
    assert not kernel.finish(cell)
    assert len(kernel.contents(cell, "display_data")) == 1
    assert "2 of 3 done, 1 failed in" in kernel.view(cell)
    table = kernel.contents(cell, "execute_result")[0]["data"]["text/html"]
    assert "<img" not in table
    assert html.escape(tag) in table


def shown_error(kernel, code):
    cell = kernel.start(code)
    assert kernel.finish(cell)
    return printable("\n".join(kernel.contents(cell, "error")[0]["traceback"]))


def test_errors_point_at_their_cell_and_line(kernel):
    cell = kernel.run("""\
        def long(lr):
            a = 1
            b = 2
            if lr == 1:
                time.sleep(600)
            c = 3
            return {"<b>": 1}["<i>"]
    """)
    name = f"Cell In[{kernel.contents(cell, 'execute_input')[0]['execution_count']}]"
    raised, hung = (
        f'{name}, line 7, in long: return {{"<b>": 1}}["<i>"]',
        f"{name}, line 5, in long: time.sleep",
    )
    sweep = "isolate.map(long, [0, 1], trial_timeout=lambda lr: 2 * lr or None{})"

    cell = kernel.run(sweep.format(", on_error='keep'"))
    assert f"at {raised}" in kernel.text(cell) and f"at {hung}" in kernel.text(cell)
    table = kernel.contents(cell, "execute_result")[0]["data"]["text/html"]
    assert "<i>" not in table and table.count("<details>") == 2
    assert html.escape(raised) in table and "Stack of every thread" in table

    whole = kernel.contents(kernel.run("_[0]"), "execute_result")[0]["data"]["text/plain"]
    assert f"{name}, line 7, in long\n" in whole and "ipykernel_" not in whole
    listed = kernel.contents(kernel.run("list(isolate.last_results())"), "execute_result")[0]["data"]
    assert "Traceback" not in listed["text/plain"]

    text = shown_error(kernel, sweep.format(""))
    assert f"{name}, line 7, in long" in text and f"at {hung}" in text

    kernel.run("import optuna; optuna.logging.disable_default_handler()")
    for code in (
        text.splitlines()[-1].strip(),  # the call of debug that it suggests
        "with isolate.Pool() as pool: pool.submit(long, 0).result()",
        "isolate.optimize(optuna.create_study(), long, 1)",
    ):
        assert re.search(r'-> 7 +return \{"<b>"', shown_error(kernel, code)), code


def test_what_a_trial_displays_reaches_the_cell_in_order(kernel):
    cell = kernel.run("""
        import matplotlib.pyplot as plt
        from IPython.display import HTML, display as imported
        def f(x):
            print("first")
            display(HTML("<b>own</b>"))
            print("second")
            imported(HTML("<b>old</b>"), display_id="same").update(HTML("<b>new</b>"))
            display("<i>text</i>", {"a": x})
            display(HTML("x" * 300_000))
            plt.plot([1, x])
            plt.show()
            print("last")
        isolate.map(f, [0, 1], n_jobs=1, progress=False);
    """)
    seen = []
    for content in kernel.contents(cell, "stream", "display_data", "update_display_data"):
        data = content.get("data", {})
        seen += content.get("text", "").splitlines() or [data.get("text/html") or data["image/png"][:5]]
    left_out = "isolate: Trial {} displayed 293 KiB, which is not shown: it would pass the limit on output, "
    for x in (0, 1):
        [notice] = [line for line in seen if line.startswith(left_out.format(x))]
        seen.remove(notice)
    assert seen == [
        line
        for x in (0, 1)
        for line in (
            *(f"[{x}] first", f"[{x}]", "<b>own</b>", f"[{x}] second", f"[{x}]", "<b>old</b>", "<b>new</b>"),
            *(f"[{x}] '<i>text</i>'", f"[{x}] {{'a': {x}}}", f"[{x}]", "iVBOR", f"[{x}] last"),
        )
    ]
    assert len({c["transient"]["display_id"] for c in kernel.contents(cell, "update_display_data")}) == 2
    quiet = kernel.run("isolate.map(f, [0], output='quiet', progress=False);")
    assert not kernel.contents(quiet, "stream", "display_data")


def test_a_notebooks_bars_are_in_the_view_and_leave_one_line(kernel, tmp_path):
    cell = kernel.start("""
        import tqdm.auto, tqdm.notebook
        def f(x):
            bar = [tqdm.auto.tqdm, tqdm.notebook.tqdm][x]
            for epoch in bar(range(2), desc="<b>epochs", mininterval=0):
                for batch in bar(range(5), desc="batches", leave=False, mininterval=0):
                    wait_for(lambda: batch < 3 or Path("go").exists())
        isolate.map(f, [0, 1]);
    """)
    both = r"&lt;b&gt;epochs: 0% 0/2 \[.*?\]  batches: 60% 3/5"
    kernel.wait(lambda: len(re.findall(both, kernel.view(cell))) == 2)
    assert re.search(r"as of \d{4}-", kernel.view(cell))
    (tmp_path / "go").touch()
    assert not kernel.finish(cell)
    lines = sorted(kernel.text(cell).splitlines())
    assert [line.partition("|")[0] for line in lines] == ["[0] <b>epochs: 100%", "[1] <b>epochs: 100%"]


def test_a_pools_output_goes_to_the_cell_that_submitted(kernel):
    first = kernel.run("pool = isolate.Pool()\npool.submit(int).result()")
    second = kernel.run("future = pool.submit(lambda: wait_for(Path('go').exists) or print('late'))")
    third = kernel.run("Path('go').touch()\nfuture.result()\npool.shutdown()")
    kernel.wait(lambda: any(kernel.text(cell) for cell in (first, second, third)))
    assert [kernel.text(cell) for cell in (first, second, third)] == ["", "[1] late\n", ""]
    assert not any(kernel.view(cell) for cell in (first, second, third))

    first = kernel.run("pool = isolate.Pool()")
    second = kernel.run(r"pool.submit(lambda: print('\ra bar, held back') or time.sleep(600));")
    third = kernel.run("pass")
    kernel.wait(lambda: any(kernel.text(cell) for cell in (first, second, third)))
    assert kernel.text(second) == "[0] a bar, held back\n"


HANG = """
def f(x):
    if x > 1:
        Path(f"pid.{os.getpid()}").touch()
        time.sleep(600)
    return x + 10
isolate.map(f, range(6))
"""


def hanging(folder):
    wait_for(lambda: len(list(folder.glob("pid.*"))) == 2)
    return [int(path.suffix[1:]) for path in folder.glob("pid.*")]


def test_an_interrupt_keeps_finished_results_and_the_kernel(kernel, tmp_path):
    cell = kernel.start(HANG)
    pids = hanging(tmp_path)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell) == "KeyboardInterrupt"
    [error] = kernel.contents(cell, "error")
    assert "isolate.last_results()" in error["evalue"]
    assert "isolate/_" not in printable("".join(error["traceback"]))
    assert not any(map(is_alive, pids))
    assert "2 of 6 done, 4 cancelled" in kernel.view(cell)
    kept = kernel.value("[t.value or type(t.error).__name__ for t in isolate.last_results().trials]")
    assert kept == [10, 11, *["TrialCancelled"] * 4]
    assert kernel.value("isolate.map(f, [0, 1])") == [10, 11]


@pytest.mark.parametrize("now", [False, True], ids=["asked", "killed"])
def test_a_restart_leaves_no_process(kernel, tmp_path, now):
    kernel.start(HANG)
    pids = hanging(tmp_path)
    before = kernel.processes()
    assert set(pids) < set(before)
    kernel.client.stop_channels()
    kernel.manager.restart_kernel(now=now)
    wait_for(lambda: not any(map(is_alive, before)), limit=30)
    kernel.connect()
    assert kernel.value("isolate.map(lambda x: len(isolate.current().gpus), [0, 1])") == [1, 1]
