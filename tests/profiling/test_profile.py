"""`profile` blames the right lines, gives advice that fits, and leaves no trace."""

import inspect
import json
import os
import random
import signal
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils import data

from tests import internals
from tests.helpers import START_METHODS, assert_same, draw, run_python, seed_everything
from tests.loader.datasets import Numbers
from tests.speech.corpus import corpus
from torchdata_ext import (
    BucketBatchSampler,
    Cached,
    DataLoader,
    LogMel,
    PadCollate,
    SeqbinAudioDataset,
    profile,
)

MATRIX, TEXT = np.arange(160 * 160).reshape(160, 160), json.dumps(list(range(30_000)))


def compute(milliseconds):
    """Take so much processor time, however busy the machine is."""
    until = time.thread_time() + milliseconds / 1e3
    while time.thread_time() < until:
        sum(range(3000))


def line_with(report, text):
    (line,) = (line for line in report.lines if text in line.source)
    return line


class Mixed:
    """Each line is of a kind that a sampling profiler blames wrongly."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.004)
        product = MATRIX @ MATRIX
        trivial = index + 1
        parsed = json.loads(TEXT)
        total = sum(number * number % 7 for number in range(30_000))
        return product[0, 0], trivial, parsed[0], total


def true_seconds():
    """Return the least processor time of `Mixed`'s lines that compute."""
    works = {
        "MATRIX @": lambda: MATRIX @ MATRIX,
        "json.loads": lambda: json.loads(TEXT),
        "total = sum": lambda: sum(number * number % 7 for number in range(30_000)),
    }
    runs = {text: [] for text in works}
    for _ in range(9):
        time.sleep(0.004)  # As in a sample, since a core is slower just after it has slept.
        for text, work in works.items():
            began = time.thread_time()
            work()
            runs[text].append(time.thread_time() - began)
    return {text: np.median(seconds) for text, seconds in runs.items()}


def largest_error(report):
    truth = true_seconds()
    shares = np.array([line_with(report, text).share for text in truth])
    seconds = np.array(list(truth.values()))
    return np.abs(shares / shares.sum() - seconds / seconds.sum()).max()


def test_shares_are_those_that_the_lines_have_by_themselves():
    # The truth itself moves when the machine's speed does, so there are several tries.
    reports = (profile(Mixed(), seconds=1) for _ in range(6))
    report = next(report for report in reports if largest_error(report) < 0.1)
    assert line_with(report, "MATRIX @").waiting < 0.3
    assert not any(line.draws for line in report.lines)
    assert line_with(report, "sleep").waiting > 0.8 and line_with(report, "index + 1").share < 0.02
    assert [line.share for line in report.lines] == sorted(
        (line.share for line in report.lines), reverse=True
    )
    source, first = inspect.getsourcelines(Mixed.__getitem__)
    line = line_with(report, "json.loads")
    assert line.file == __file__ and source[line.line - first].strip() == line.source


class Pictures:
    def __init__(self):
        self.rng, self.reads = np.random.default_rng(0), 0

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.reads += 1
        large = np.resize(np.arange(251, dtype=np.uint8), (400, 400, 3))
        compute(4)
        picture = large[::4, ::4].copy()
        top = random.randrange(30)
        left = self.rng.integers(30)
        gain = torch.rand(()) * 0 + 1
        return torch.from_numpy(picture[top : top + 64, left : left + 64]) / 255 * gain


def slow_collate(samples):
    time.sleep(0.001)  # Collating.
    return torch.stack(samples)


@pytest.mark.parametrize("kind", [DataLoader, data.DataLoader])
def test_it_marks_draws_and_says_where_to_cut_and_how_large_that_is(kind, monkeypatch):
    internals.replace(monkeypatch, core_share=lambda: 4)
    report = profile(kind(Pictures(), 8, num_workers=1, collate_fn=slow_collate), seconds=0.4)
    drawing = sorted(line.source.split()[0] for line in report.lines if line.draws)
    assert drawing == ["gain", "left", "top"] and line_with(report, "Collating").waiting > 0.5
    advice = " ".join(report.advice)
    assert f"before test_profile.py:{line_with(report, 'randrange').line} take" in advice
    assert "The cache would take about 30.0 MB" in advice
    assert "num_workers=4, it would load about 4.0×" in advice and "Return uint8" in advice
    assert "concurrency" not in advice and "SharedList" not in advice


def test_advice_for_waiting_for_long_lists_and_for_what_is_already_done():
    waiting = Numbers(500, lambda index: time.sleep(0.005) or index)
    waiting.paths = [(f"{number:0100}", number) for number in range(100_000)]
    advice = " ".join(profile(DataLoader(waiting, 16), seconds=0.3).advice)
    assert "concurrency=16" in advice and "dataset.paths" in advice and "SharedList" in advice
    assert "No line of the dataset draws random numbers, so Cached(dataset)" in advice
    loader = DataLoader(Cached(waiting), 16, concurrency=4)
    advice = " ".join(profile(loader, seconds=0.3).advice)
    assert "Cached" not in advice and "concurrency" not in advice
    assert not profile(DataLoader(range(500), 16), seconds=0.1).advice


def test_a_librarys_transforms_are_steps_of_the_line_that_calls_them():
    steps = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 5), torch.nn.Dropout())
    dataset = Numbers(99, lambda index: steps(torch.ones(3, 99, 99)).detach())
    report = profile(dataset, seconds=0.3)
    line = report.lines[0]
    assert "steps(torch.ones" in line.source and line.draws
    assert {step.source: step.draws for step in line.steps} == {
        "Sequential": False,
        "Conv2d": False,
        "Dropout": True,
    }
    assert "before Dropout at" in report.advice[0] and "Conv2d" in str(report)


def test_streams_and_our_own_datasets(tmp_path):
    class Stream(data.IterableDataset):
        def __iter__(self):
            for number in range(5):
                time.sleep(0.002)  # In the stream.
                yield number

    report = profile(DataLoader(Stream(), 2), seconds=0.3)
    assert "In the stream" in report.lines[0].source and report.samples > 5
    speech = SeqbinAudioDataset(corpus(tmp_path)[0], transform=[LogMel(), lambda sample: sample])
    batches = BucketBatchSampler(speech.durations, batch_size=2)
    report = profile(
        DataLoader(speech, batch_sampler=batches, collate_fn=PadCollate()), seconds=0.3
    )
    assert {"LogMel", "PadCollate"} <= {line.source for line in report.lines}
    assert "torchdata_ext's own work" in str(report) and "LogMel" in report._repr_html_()


class Counting:
    """This sampler has a state that it doesn't offer."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.permutation(6) + self.epoch)


@pytest.mark.parametrize("kind", [DataLoader, data.DataLoader])
@pytest.mark.parametrize("sampler", [None, Counting, lambda: (k for k in range(6))])
def test_it_changes_nothing(kind, sampler):
    def epochs(is_profiled):
        seed_everything(0)
        dataset, generator = Pictures(), torch.Generator().manual_seed(1)
        order = sampler() if sampler else data.RandomSampler(dataset, num_samples=6)
        loader = kind(dataset, 3, sampler=order, generator=generator)
        if is_profiled:
            tracer = sys.gettrace()
            assert profile(loader, seconds=0.05).samples and sys.gettrace() is tracer
        return list(loader), dataset.reads, draw(), generator.get_state()

    assert_same(epochs(True), epochs(False))


def test_it_survives_a_crash_and_keeps_what_it_had():
    def load(index):
        compute(1)
        if index == 9:
            os.kill(os.getpid(), signal.SIGSEGV)
        return index

    report = profile(DataLoader(Numbers(100_000, load), 2), seconds=0.5)
    assert [(one.index, "SIGSEGV" in str(one)) for one in report.failures] == [(9, True)]
    assert report.samples > 6 and "The worker failed" in str(report)


@pytest.mark.parametrize(
    ("load", "text"),
    [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: signal.pause(), "gave no batch for 1 s")],
)
def test_a_dataset_that_always_fails_or_hangs(load, text):
    report = profile(DataLoader(Numbers(9, load), 2, num_workers=1, timeout=1))
    assert not report.lines and not report.advice
    assert text in str(report) and "No sample could be loaded" in report._repr_html_()


def test_a_notebook_gets_the_source_as_text_with_bars():
    report = profile(Numbers(9, lambda _: time.sleep(0.002) or "<script>\x1b"), seconds=0.1)
    page = report._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and "width:1" in page


@pytest.mark.parametrize(
    ("subject", "options", "problem"),
    [("a.h5", {}, "not a str"), ([], {}, "no samples"), ([1], {"seconds": 0}, "positive number")],
)
def test_bad_arguments(subject, options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        profile(subject, **options)


@pytest.mark.parametrize("method", START_METHODS)
def test_any_start_method(tmp_path, method):
    script = f"""
        import time, torchdata_ext

        class Slow:
            def __len__(self):
                return 9

            def __getitem__(self, index):
                time.sleep(0.002)
                return index

        if __name__ == "__main__":
            options = dict(num_workers=1, multiprocessing_context="{method}")
            loader = torchdata_ext.DataLoader(Slow(), **options)
            print(torchdata_ext.profile(loader, seconds=0.1).lines[0].source)
        """
    assert run_python(script, tmp_path).stdout == "time.sleep(0.002)\n"


def test_the_statistics_point_to_it_only_when_the_loop_waits():
    loader = DataLoader(Numbers(4, lambda index: time.sleep(0.01) or index))
    list(loader)
    assert "profile(loader)" in str(loader.stats)
    assert "profile" not in str(type(loader.stats)(batches=1, wait_share=0.01))
