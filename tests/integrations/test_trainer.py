"""`LoaderTrainer` in one process."""

import random

import pytest
import torch
from torch.utils import data

from tests.batching.test_pack_collate import language_model
from torchdata_ext import BucketBatchSampler, DataLoader, Mix, PackCollate, PadCollate

pytestmark = pytest.mark.slow


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, input_ids):
        self.seen.append(input_ids[:, 0].tolist())
        return {"loss": self.bias.sum() * 0}


def trainer_for(folder, loader, trainer=(), model=None, **options):
    transformers = pytest.importorskip("transformers")
    from torchdata_ext.integrations import LoaderTrainer

    options = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        **options,
    }
    return LoaderTrainer(
        model or Recorder(),
        transformers.TrainingArguments(folder, **options),
        train_loader=loader,
        **dict(trainer),
    )


def samples(count=12):
    return [{"input_ids": torch.full((2 + k % 3,), k)} for k in range(count)]


def test_evaluation_collates_whole_samples_as_training_does(tmp_path):
    def collate(rows):
        return {"input_ids": torch.tensor([[row["raw"]] for row in rows])}

    rows = [{"raw": k} for k in range(3)]
    trainer = trainer_for(tmp_path, DataLoader(rows, 2, collate_fn=collate), {"eval_dataset": rows})
    trainer.evaluate(), trainer.predict(rows)
    assert trainer.model.seen == [[0, 1, 2]] * 2 and trainer.args.remove_unused_columns


def test_evaluation_adds_no_rows_for_fixed_shapes_and_a_data_collator_comes_first(tmp_path):
    buckets = BucketBatchSampler([4] * 12, batch_size=12)
    loader = DataLoader(
        samples(), batch_sampler=buckets, collate_fn=PadCollate(lengths=False, buckets=buckets)
    )
    trainer = trainer_for(tmp_path, loader, {"eval_dataset": samples(3)})
    trainer.evaluate()
    assert trainer.model.seen == [[0, 1, 2]]
    assert trainer_for(tmp_path, loader, {"data_collator": list}).data_collator is list


def test_an_eval_dataset_s_batches_need_not_fit_a_packed_row(tmp_path):
    loader = DataLoader(samples(), collate_fn=PackCollate(length=4))
    trainer = trainer_for(tmp_path, loader, {"eval_dataset": samples(3)})
    assert next(iter(trainer.get_eval_dataloader()))["cu_seqlens"].tolist() == [0, 2, 5, 9]


def test_a_shuffled_eval_loader_has_the_same_batches_each_time(tmp_path):
    loader = DataLoader(samples(), 4, shuffle=True, collate_fn=PadCollate(lengths=False))
    trainer = trainer_for(tmp_path, loader, {"eval_loader": loader})
    trainer.evaluate(), trainer.evaluate()
    assert trainer.model.seen[:3] == trainer.model.seen[3:] and trainer.model.seen[0] != [
        0,
        1,
        2,
        3,
    ]


def test_an_eval_loader_serves_evaluation_during_training(tmp_path):
    loader, evaluated = (
        DataLoader(samples(4), size, collate_fn=PadCollate(lengths=False)) for size in (4, 3)
    )
    trainer = trainer_for(
        tmp_path, loader, {"eval_loader": evaluated}, eval_strategy="epoch", num_train_epochs=2
    )
    trainer.train()
    assert trainer.model.seen == [[0, 1, 2, 3], [0, 1, 2], [3]] * 2
    with pytest.raises(ValueError, match="not both"):
        trainer_for(tmp_path, loader, {"eval_loader": evaluated, "eval_dataset": samples()})


def test_an_eval_loader_that_could_give_wrong_results_is_refused_before_training(tmp_path):
    loader, skipping = DataLoader(samples()), DataLoader(samples(), on_error="skip")
    for other in (data.DataLoader(samples()), {"dev": loader}):
        with pytest.raises(TypeError, match="one torchdata_ext DataLoader"):
            trainer_for(tmp_path, loader, {"eval_loader": other})
    with pytest.raises(ValueError, match="no longer line up"):
        trainer_for(tmp_path, loader, {"eval_loader": skipping})
    with pytest.raises(ValueError, match="no longer line up"):
        trainer_for(tmp_path, loader).predict(skipping)


def test_predictions_on_a_part_of_the_dataset_are_in_its_order(tmp_path):
    class Echo(Recorder):
        def forward(self, input_ids):
            return {"logits": input_ids[:, 0]}

    part = BucketBatchSampler([1] * 12, batch_size=5, drop_last=True)
    loader = DataLoader(samples(), batch_sampler=part, collate_fn=PadCollate(lengths=False))
    found = trainer_for(tmp_path, loader, model=Echo()).predict(loader).predictions.tolist()
    assert len(found) == 10 and found == sorted(found)


def texts_and_their_loss(model):
    """Return samples, of which one has no labels, and the mean loss over all labels."""
    tokens = [torch.randint(40, (n,)) for n in (20, 2, 3, 2, 1, 4, 2, 17, 3, 9, 2, 5)]
    texts = [{"input_ids": one, "labels": one} for one in tokens]
    texts.append({"input_ids": tokens[0], "labels": torch.full((20,), -100)})
    count = sum(len(one) - 1 for one in tokens)
    losses = [model(one[None], labels=one[None], num_items_in_batch=count).loss for one in tokens]
    return texts, sum(losses)


def packed_loader(texts):
    lengths = [len(text["input_ids"]) for text in texts]
    rows = BucketBatchSampler(lengths, max_batch_length=20, pack=True)
    return DataLoader(texts, batch_sampler=rows, collate_fn=PackCollate(length=20))


def test_the_loss_of_packed_rows_is_the_mean_over_all_labels(tmp_path):
    model = language_model()
    texts, loss = texts_and_their_loss(model)
    loader = packed_loader(texts)
    trainer = trainer_for(tmp_path, loader, {"eval_loader": loader}, model)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert trainer.predict().metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["Bloom", "Mamba", "Roberta"])
@pytest.mark.parametrize("job", ["train", "evaluate"])
def test_a_model_that_cannot_take_packed_rows_is_refused(tmp_path, kind, job):
    # The first row has one sample, and so shows nothing.
    rows = [[0], [1, 2]]
    texts = texts_and_their_loss(language_model())[0]
    loader = DataLoader(texts, batch_sampler=rows, collate_fn=PackCollate())
    trainer = trainer_for(tmp_path, loader, {"eval_loader": loader}, language_model(kind, None))
    with pytest.raises(ValueError, match="wrong loss for packed rows"):
        getattr(trainer, job)()


@pytest.mark.parametrize("kind", ["GPT2", "Mixtral"])
@pytest.mark.parametrize("bf16", [False, True])
def test_trying_a_model_on_a_packed_row_changes_nothing_in_training(tmp_path, kind, bf16):
    from transformers import Trainer

    texts, weights = texts_and_their_loss(language_model())[0][1:4], []
    for is_ours in (True, False):
        model = language_model(kind, num_key_value_heads=2)
        loader = DataLoader(texts, 3, collate_fn=PackCollate(), seeding="batch")
        trainer = trainer_for(tmp_path, loader, model=model, max_steps=2, bf16=bf16)
        if not is_ours:
            trainer.training_step = Trainer.training_step.__get__(trainer)
        trainer.train()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_accumulated_packed_rows_give_the_step_of_their_samples_apart(tmp_path):
    model = language_model()
    texts, loss = texts_and_their_loss(model)
    weights = list(model.parameters())
    gradients = torch.autograd.grad(loss, weights)
    expected = [weight - gradient for weight, gradient in zip(weights, gradients, strict=True)]
    loader = packed_loader(texts)
    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    trainer_for(
        tmp_path, loader, model=model, gradient_accumulation_steps=len(loader), **options
    ).train()
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-3)


def test_training_on_packed_rows_resumes_exactly_between_evaluations(tmp_path):
    texts = texts_and_their_loss(language_model())[0][:-1]
    options = {"max_steps": 9, "save_strategy": "steps", "save_steps": 5}
    options |= {"eval_strategy": "steps", "eval_steps": 2}
    models = []
    for checkpoint in (None, str(tmp_path / "checkpoint-5")):
        loader = packed_loader(texts)
        trainer = trainer_for(
            tmp_path, loader, {"eval_loader": loader}, language_model(), **options
        )
        trainer.train(checkpoint)
        models.append(trainer.model.state_dict())
    torch.testing.assert_close(*models, atol=0, rtol=0)


@pytest.mark.parametrize("options", [{"max_steps": 6}, {"num_train_epochs": 1}])
def test_the_rate_counts_the_loaders_samples(tmp_path, options):
    mixed = BucketBatchSampler([1] * 12, batch_size=2, mix=Mix([0, 1] * 6, epoch_size=24))
    for order in ({"batch_size": 2}, {"batch_sampler": mixed}):
        loader = DataLoader(samples(), **order, collate_fn=PadCollate(lengths=False))
        metrics = trainer_for(tmp_path, loader, **options).train().metrics
        assert metrics["train_samples_per_second"] / metrics[
            "train_steps_per_second"
        ] == pytest.approx(2, rel=0.02)


class Reshuffled(data.IterableDataset):
    seed = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = random.Random(None if self.seed is None else self.seed + self.epoch).sample(
            range(24), 24
        )
        return ({"input_ids": torch.full((3,), k)} for k in order)


@pytest.mark.parametrize("step", [3, 6, 9, 12])
@pytest.mark.parametrize("has_state", [True, False])
def test_a_stream_resumes_in_any_pass(tmp_path, step, has_state):
    whole, resumed = (
        trainer_for(
            tmp_path / name,
            DataLoader(Reshuffled(), 4),
            max_steps=20,
            save_strategy="steps",
            save_steps=3,
        )
        for name in "ab"
    )
    whole.train()
    if not has_state:
        (tmp_path / f"a/checkpoint-{step}/loader_state_0.pth").unlink()
    resumed.train(str(tmp_path / f"a/checkpoint-{step}"))
    assert (
        resumed.model.seen == whole.model.seen[step:]
        and whole.model.seen[:6] != whole.model.seen[6:12]
    )


def test_a_stream_that_cannot_resume_exactly_is_refused_unless_the_data_is_not_skipped(tmp_path):
    def make(**options):
        stream = Reshuffled()
        stream.seed = None
        return trainer_for(
            tmp_path,
            DataLoader(stream, 4),
            max_steps=4,
            save_strategy="steps",
            save_steps=3,
            **options,
        )

    make().train()
    with pytest.raises(ValueError, match="can't resume exactly"):
        make().train(str(tmp_path / "checkpoint-3"))
    assert make(ignore_data_skip=True).train(str(tmp_path / "checkpoint-3")).global_step == 4


def test_a_batch_size_that_cannot_be_found_is_refused(tmp_path):
    with pytest.raises(ValueError, match="auto_find_batch_size"):
        trainer_for(tmp_path, DataLoader(samples()), auto_find_batch_size=True)
