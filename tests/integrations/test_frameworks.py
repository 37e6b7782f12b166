"""Real jobs on several ranks."""

import json

import pytest

from tests.integrations.jobs import ACCELERATE_ORDERS, CHECKPOINTED, COUNT, TRAINER_ORDERS
from tests.integrations.launching import run_ranks, torchrun

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("ranks", [1, 2])


def launch(folder, ranks, *arguments, succeeds=True, module="jobs", launcher=run_ranks):
    done = launcher(folder, ranks, "-m", f"tests.integrations.{module}", *arguments)
    assert (done.returncode == 0) == succeeds, done.stderr[-6000:]


def logs(folder, run):
    """For each rank, its batches."""
    return [
        list(map(json.loads, path.read_text().splitlines()))
        for path in sorted(folder.glob(f"{run}.*.jsonl"))
    ]


def indices(shares, epoch):
    return [
        index
        for share in shares
        for batch in share
        if batch["epoch"] == epoch
        for index in batch["indices"]
    ]


def test_ddp_skips_a_bad_sample_is_killed_and_resumes_on_three_ranks(tmp_path):
    launch(tmp_path, 2, "ddp", "first", succeeds=False, launcher=torchrun)
    launch(tmp_path, 3, "ddp", "resumed")
    first, resumed = logs(tmp_path, "first"), logs(tmp_path, "resumed")
    assert (len(first), len(resumed)) == (2, 3)
    assert len(set(map(len, first))) == len(set(map(len, resumed))) == 1
    for epoch in range(2):
        assert sorted(indices(first + resumed, epoch)) == [
            index for index in range(COUNT) if index != 7
        ]
    refusals = [line["message"] for share in logs(tmp_path, "refusals") for line in share]
    assert [
        sum(text in one for one in refusals) for text in ("isn't sharded", "shares would overlap")
    ] == [2, 1]


@both
def test_distributed_checkpoint(tmp_path, ranks):
    launch(tmp_path, ranks, "distributed_checkpoint")
    for name in CHECKPOINTED:
        assert len(logs(tmp_path, name)) == ranks and logs(tmp_path, f"{name}-middle") == logs(
            tmp_path, name
        ), name
    if ranks == 2:
        launch(tmp_path, 3, "distributed_checkpoint_on_other_ranks")
        left = [share[: len(share) // 2] for share in logs(tmp_path, "sharded")]
        assert sorted(indices(logs(tmp_path, "regrown"), 0)) == sorted(indices(left, 0))


def check_run(folder, order, ranks, moments=("middle",)):
    shares = logs(folder, order)
    assert len(shares) == ranks and len(set(map(len, shares))) == 1
    steps = len(shares[0]) // 3
    epochs = [
        [k for share in shares for b in share[e * steps :][:steps] for k in b["indices"]]
        for e in range(3)
    ]
    assert epochs[0] != epochs[1] != epochs[2] != epochs[0]
    for seen in epochs:
        # The frameworks' own sharding repeats a few samples, to even out the ranks.
        assert sorted(seen if order.startswith(("sharded", "buckets")) else set(seen)) == list(
            range(COUNT)
        )
        assert len(seen) < COUNT + 10
    noise = [
        batch["noise"][0]
        for share in shares
        for k, batch in enumerate(share, 1)
        if k % steps or "-" not in order
    ]
    assert len(set(noise)) == len(noise)
    for moment in moments:
        done = 2 * steps if moment == "end" else steps + 2
        resumed, expected = logs(folder, f"{order}-{moment}"), [share[done:] for share in shares]
        if "-" in order and ranks > 1:
            # Accelerate fills up the last step from the first batch that it has seen, which is now
            # another.
            for share in resumed[1:] + expected[1:]:
                del share[steps - 3]
        assert resumed == expected, (order, moment)


@both
def test_lightning(tmp_path, ranks):
    launch(tmp_path, ranks, "lightning")
    for order in ("sharded", "shuffle", "sharded+prefetcher"):
        check_run(tmp_path, order, ranks, ("middle", "end"))
    for whole, resumed in zip(
        logs(tmp_path, "strided"), logs(tmp_path, "strided-middle"), strict=True
    ):
        assert [batch["indices"] for batch in resumed] == [
            batch["indices"] for batch in whole[12 // ranks + 2 :]
        ]
    if ranks == 1:
        check_run(tmp_path, "buckets", 1, ())
        check_run(tmp_path, "shuffle+prefetcher", 1, ())
    else:
        assert not logs(tmp_path, "buckets") and not logs(tmp_path, "shuffle+prefetcher")
        assert ["DevicePrefetcher" in line["message"] for line in logs(tmp_path, "refused")[1]] == [
            False,
            True,
        ]


@both
def test_accelerate(tmp_path, ranks):
    launch(tmp_path, ranks, "accelerate")
    for order in ACCELERATE_ORDERS:
        check_run(tmp_path, order, ranks)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.soak)])
def test_gather_for_metrics_gives_each_sample_of_a_distributed_sampler_once(tmp_path, ranks):
    launch(tmp_path, ranks, "metrics")
    shares = logs(tmp_path, "metrics")
    assert list(map(len, shares)) == [21] * ranks
    for run in (run for share in shares for run in share):
        assert (
            sorted(run["tensors"]) == sorted(map(int, run["objects"])) == list(range(run["count"]))
        )


@pytest.mark.parametrize(("ranks", "hook"), [(1, "kept"), (2, "kept"), (1, "removed")])
def test_hugging_face_trainer(tmp_path, ranks, hook):
    launch(tmp_path, ranks, "trainer", hook)
    for order in TRAINER_ORDERS:
        check_run(tmp_path, order, ranks, ("middle", "stateless"))


@both
def test_the_trainer_weighs_each_evaluated_sample_once_and_predicts_in_the_datasets_order(
    tmp_path, ranks
):
    launch(tmp_path, ranks, "evaluation")
    runs = [run for share in logs(tmp_path, "evaluation") for run in share]
    assert len(runs) == 6 * ranks
    for run in runs:
        labels = sorted(run["labels"]) if run["is_shuffled"] else run["labels"]
        assert run["predictions"] == run["labels"] and labels == list(range(COUNT))
        assert run["loss"] == pytest.approx((COUNT - 1) / 2, abs=1e-3)


def test_the_trainer_resumes_on_other_ranks_with_every_sample_or_refuses(tmp_path):
    launch(tmp_path, 2, "rows", "two:1:")
    launch(tmp_path, 4, "rows", "wide:2:")  # One update is a third of an epoch, and leaves 16 rows.
    resumed = [f"one-{step}:2:two/checkpoint-{step}" for step in (4, 11, 15)]
    again = [f"again-{step}:2:one-4/checkpoint-{step}" for step in (7, 10, 11)]
    misfits = ["fewer:1:two/checkpoint-4", "changed:3:one-4/checkpoint-7"]
    misfits += ["narrow:7:wide/checkpoint-1"]
    older = ["older:2:two/checkpoint-4", "older-11:2:two/checkpoint-11"]
    launch(tmp_path, 1, "rows", *resumed, *again, "one:2:", *misfits, "plain:1:", *older)
    back = ["two-4:1:one/checkpoint-4", "back:1:one-4/checkpoint-7"]
    launch(tmp_path, 2, "rows", *back, "more:1:plain/checkpoint-12")
    # Each run of a job, with the batches that each of its ranks had at the checkpoint.
    jobs = [{"two": step, f"one-{step}": None} for step in (4, 11, 15)]
    jobs += [{"two": 4, "one-4": 2 * (step - 4), f"again-{step}": None} for step in (7, 10, 11)]
    jobs += [{"one": 8, "two-4": None}, {"two": 4, "one-4": 6, "back": None}]
    jobs += [{"two": 11, "older-11": None}]
    for job in jobs:
        shares = [share[:batches] for run, batches in job.items() for share in logs(tmp_path, run)]
        seen = [index for share in shares for row in share for index in row["indices"]]
        assert sorted(seen) == sorted([*range(42)] * 2), job
    for run in ("fewer", "more", "changed"):
        assert all("Keep ranks ×" in share[0]["error"] for share in logs(tmp_path, run))
    assert "takes 3 updates here" in logs(tmp_path, "narrow")[0][0]["error"]
    assert "Upgrade transformers" in logs(tmp_path, "older")[0][0]["error"]


def test_generation_and_packed_rows_are_evaluated_alike_on_one_rank_and_on_two(tmp_path):
    losses = []
    for ranks in (1, 2):
        folder = tmp_path / str(ranks)
        folder.mkdir()
        launch(folder, ranks, "generation")
        apart = logs(folder, "apart")[0][0]["tokens"]
        runs = [run for share in logs(folder, "generation") for run in share]
        assert len(runs) == 5 * ranks and len(set(map(tuple, apart))) > 1
        for run in runs:
            assert run["labels"] == list(range(2, 15))
            for found, expected in zip(run["tokens"], apart, strict=True):
                assert found[: len(expected)] == expected and not any(found[len(expected) :])
        losses += [[line["loss"] for line in share] for share in logs(folder, "losses")]
    assert losses[1] == losses[2] == pytest.approx(losses[0], rel=1e-5)
