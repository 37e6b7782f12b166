"""In a real kernel."""

import pytest
import torch

from tests.helpers import ROOT, Library
from torchdata_ext import FailureReport, plot

nbformat, nbclient, kernels = map(Library, ("nbformat", "nbclient", "jupyter_client.manager"))


@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)
@pytest.mark.timeout(600)
@pytest.mark.soak
def test_notebook(path, request):
    if "whisper" in path.stem:
        request.getfixturevalue("whisper_tiny")
    notebook = nbclient.NotebookClient(nbformat.read(path, 4), timeout=400).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("text/html" in output.get("data", ()) for output in outputs)


SETUP = """
import multiprocessing, os, signal, threading
from torchdata_ext import DataLoader
class Data:
    def __init__(self, fault): self.fault = fault
    def __len__(self): return 99
    def __getitem__(self, index): return self.fault() if index == 9 else index
def interrupt():
    while "poll" not in open(f"/proc/{os.getppid()}/wchan").read(): os.sched_yield()
    os.kill(os.getppid(), signal.SIGINT), threading.Event().wait()
"""


@pytest.mark.slow
def test_no_worker_outlives_a_rerun_an_interrupt_or_a_crash():
    manager, client = kernels.start_new_kernel()

    def run(code):
        reply = client.execute_interactive(
            code, timeout=60, output_hook=lambda _: None, stop_on_error=False
        )["content"]
        return reply.get("ename"), reply.get("evalue")

    def workers(count):
        return run(f"assert len(multiprocessing.active_children()) == {count}") == (None, None)

    try:
        run(SETUP)
        for _ in range(2):
            run(
                "loader = DataLoader(range(9), num_workers=2, persistent_workers=True); "
                "list(loader);"
            )
            assert workers(2)
        run("del loader")
        assert (
            run("list(DataLoader(Data(interrupt), sampler=[9], num_workers=2))")[0]
            == "KeyboardInterrupt"
        )
        assert workers(0)
        assert (
            run("for _ in DataLoader(range(99), num_workers=2): raise KeyboardInterrupt")[0]
            == "KeyboardInterrupt"
        )
        assert workers(0)
        name, text = run("list(DataLoader(Data(os.abort), num_workers=2))")
        assert name == "WorkerCrashError" and "sample 9" in text
        assert workers(0)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_users_text_stays_text():
    text = "<script>$\\x{$"
    report = FailureReport(kind="exception", event=text, cause=text, stack=text)
    picture = plot([{"audio": torch.ones(2, 900), "sample_rate": 8000, "text": text}])
    for html in (report._repr_html_(), picture._repr_html_()):
        assert "&lt;script&gt;" in html and "<script>" not in html
