"""Keeping our loader in the Hugging Face Trainer.

That builds stock loaders, and resumes by counting steps.
"""

import contextlib
import itertools
import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import data
from transformers import Seq2SeqTrainer, Trainer, TrainerState, trainer

from torchdata_ext.batching import plans
from torchdata_ext.batching.padding import without_fixed_shapes
from torchdata_ext.compat import transformers_private
from torchdata_ext.core.display import counted
from torchdata_ext.integrations._accelerate import dispatches, prepare_loader
from torchdata_ext.integrations._evaluation import Evaluation, check_eval_loader
from torchdata_ext.integrations._packed_rows import PackedRowCheck, labels_in_row, samples_in
from torchdata_ext.loader.dataloader import DataLoader
from torchdata_ext.loader.history import config_of, history_of
from torchdata_ext.loader.order.samplers import mean_batch_size, sampler_chain, share_of
from torchdata_ext.loader.resume.stored import LoaderState

_STATE_FILE = "loader_state_{rank}.pth"
_TRAINERS_ARGUMENTS = ("model", "args", "data_collator", "train_dataset", "eval_dataset")
_OR_START_AN_EPOCH = "or pass ignore_data_skip=True to go on from the start of an epoch."


class _Epochs:
    """This numbers a resumed run's passes as the unbroken run would.

    The Trainer counts a stream's from 0 again.
    """

    def __init__(self, prepared: Any) -> None:
        self._prepared = prepared
        self._set_epoch = prepared.set_epoch
        prepared.set_epoch = self.set_epoch
        self._offset = 0
        self._resumed: int | None = None

    def resume_at(self, epoch: int) -> None:
        """Make the next epoch that the Trainer names stand for this one."""
        self._resumed = epoch

    def set_epoch(self, epoch: int) -> None:
        if self._resumed is not None:
            self._offset, self._resumed = self._resumed - epoch, None
        self._set_epoch(epoch + self._offset)
        # The wrapper calls us again with this when it is iterated.
        self._prepared.iteration = epoch


class LoaderTrainer(Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that trains on our loader, and keeps its state in checkpoints.

    Given `Seq2SeqTrainingArguments(predict_with_generate=True)`, it is a `Seq2SeqTrainer` too, and
    generates in evaluation. To combine it with another trainer, list it first:
    `class Mine(LoaderTrainer, OtherTrainer)`.

    The Trainer finds its place from its count of updates. So to resume on another number of ranks,
    change `gradient_accumulation_steps` to keep their product the same. Otherwise the checkpoint is
    refused.

    It tries a model of transformers on the first row from `PackCollate`, and refuses one that
    doesn't keep the samples apart.

    Args:
        train_loader: The loader to train on. Without a `data_collator`, `eval_dataset` gets its
            collate function.
        eval_loader: The loader for `evaluate()` and `predict()`, in place of an `eval_dataset`. The
            ranks take turns at its batches, so each sample counts once, and results are the same on
            any number of ranks. The loss weighs each batch by its samples, but for packed rows with
            a label for each token it is the mean over all labels. With our samplers, predictions
            come in the dataset's order, also for `compute_metrics`, unless `batch_eval_metrics` or
            `eval_do_concat_batches=False` keeps them in batches; packed rows stay rows. It can't
            have `on_error="skip"`. An iterable dataset is shared out by Accelerate, and so is
            torch's batching under `split_batches`, `dispatch_batches` or `eval_use_gather_object`.
            Its repeats in the last step still count in that step's loss.
    """

    gather_function: Any
    compute_metrics: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> "LoaderTrainer":
        # A plain Trainer would ignore `predict_with_generate`, and score logits as if generated.
        arguments = (dict(zip(_TRAINERS_ARGUMENTS, args, strict=False)) | kwargs).get("args")
        generates = getattr(arguments, "predict_with_generate", False)
        if generates and not issubclass(cls, Seq2SeqTrainer):
            cls = type(cls.__name__, (cls, Seq2SeqTrainer), {"__module__": cls.__module__})
        return object.__new__(cls)

    def __init__(
        self,
        *args: Any,
        train_loader: DataLoader[Any],
        eval_loader: DataLoader[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        positional = dict(zip(_TRAINERS_ARGUMENTS, args, strict=False))
        given = positional | kwargs
        datasets = {"train_dataset": train_loader.dataset}
        if eval_loader is not None:
            check_eval_loader(eval_loader)
            if given.get("eval_dataset") is not None:
                raise ValueError("Give LoaderTrainer an eval_loader or an eval_dataset, not both.")
            datasets["eval_dataset"] = eval_loader.dataset
        for name, dataset in datasets.items():
            if name not in positional and kwargs.get(name) is None:
                kwargs[name] = dataset
        super().__init__(*args, **kwargs)
        if self.args.auto_find_batch_size:
            raise ValueError(
                "auto_find_batch_size can't shrink train_loader's batches. Set their size in the "
                "loader."
            )
        self.train_loader, self.eval_loader = train_loader, eval_loader
        is_batched = train_loader.batch_sampler is not None
        self._collates_as_loader = is_batched and given.get("data_collator") is None
        if self._collates_as_loader:
            self.data_collator = without_fixed_shapes(train_loader.collate_fn)
        # That of the last of our loaders to be evaluated.
        self._evaluation: Evaluation | None = None
        self._is_evaluating = False
        self._packed_rows = PackedRowCheck(self.accelerator)
        self._saved_state: dict[str, Any] | None = None
        self._checkpoint: str | None = None
        self._extra_batches = 0

    def get_train_dataloader(self) -> Any:
        self._prepared = prepare_loader(self.accelerator, self.train_loader)
        self._epochs = _Epochs(self._prepared)
        self._extra_batches = 0
        if self._saved_state is not None:
            self._prepared.load_state_dict(self._saved_state)
            if trainer.has_length(self._prepared):
                stored = LoaderState.decode(self._saved_state, self.args.process_index)
                finished = self._saved_state.get("_iterator_finished", False)
                self._check_ranks(stored, finished=finished)
            self._epochs.resume_at(self._prepared.iteration)
        return self._prepared

    def _check_ranks(self, stored: LoaderState, *, finished: bool) -> None:
        """Refuse a number of ranks on which the Trainer would cut short or leave out epochs."""
        loader = self._prepared.base_dataloader
        sampler = config_of(loader).index_sampler
        share = history_of(loader).checkpointer.share or share_of(sampler_chain(sampler))
        left = None if finished else _left_after_other_ranks(sampler, stored)
        if stored.ranks == share.ranks and left is None:
            return
        state = TrainerState.load_from_json(f"{self._checkpoint}/{trainer.TRAINER_STATE_NAME}")
        reached = math.ceil(state.epoch) if finished else state.epoch
        accumulated = self.args.gradient_accumulation_steps
        updates = max(1, math.ceil(len(self._prepared) / accumulated))
        epochs, done = divmod(state.global_step, updates)
        # An epoch's last update may have fewer batches, so the others are a little more of it.
        if not done / updates - 1e-9 <= reached - epochs <= done / max(updates - 1, 1) + 1e-9:
            raise ValueError(
                f"{self._checkpoint} is from {counted(stored.ranks, 'rank')}, after {reached:.2f} "
                f"epochs. On {share.ranks}, the Trainer would take its updates for "
                f"{state.global_step / updates:.2f} epochs, and leave out or repeat samples. Keep "
                f"ranks × gradient_accumulation_steps as it was, {_OR_START_AN_EPOCH}"
            )
        if left is not None:
            self._fit_epoch(left, done, updates)

    def _fit_epoch(self, left: int, done: int, updates: int) -> None:
        """Give the resumed epoch room for the batches that are `left`, after `done` updates.

        Batches were split to even out the earlier ranks, so it may have a few more than `len()`.
        """
        accumulated = self.args.gradient_accumulation_steps
        needed = math.ceil(left / accumulated)
        if needed != updates - done:
            raise ValueError(
                f"The epoch in {self._checkpoint} has run on another number of ranks. Its rest "
                f"takes {counted(needed, 'update')} here, and the Trainer would make "
                f"{updates - done}. Finish it with the ranks and gradient_accumulation_steps that "
                f"it had, {_OR_START_AN_EPOCH}"
            )
        self._extra_batches = done * accumulated + left - len(self._prepared)
        if self._extra_batches and not transformers_private.can_resize_an_epoch():
            raise ValueError(
                f"The epoch in {self._checkpoint} has run on another number of ranks, which "
                "changed its number of batches, and this release of transformers would end it at "
                "the wrong one. Upgrade transformers, finish the epoch on the ranks that began it, "
                f"{_OR_START_AN_EPOCH}"
            )

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        if self._extra_batches:
            transformers_private.resize_first_epoch(kwargs, self._extra_batches)
        return super()._run_epoch(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._saved_state is not None:
            return dataloader
        # The checkpoint has no state of the loader, as a plain Trainer's doesn't.
        if not trainer.has_length(dataloader):
            return self._rest_of_stream(dataloader, num_batches)
        if isinstance(dataloader.dataset, data.IterableDataset) or dispatches(dataloader):
            resumed = prepare_loader(self.accelerator, self.train_loader)
            resumed.skip_batches = num_batches
            return resumed
        history_of(dataloader.base_dataloader).checkpointer.skip(num_batches)
        return dataloader

    def _rest_of_stream(self, dataloader: Any, num_batches: int) -> Iterator[Any]:
        """Read past so many batches, in as many passes as that takes, and yield the last's rest."""
        for epoch in itertools.count():
            dataloader.set_epoch(epoch)
            batches = iter(dataloader)
            passed = sum(1 for _ in itertools.islice(batches, num_batches))
            num_batches -= passed
            if not num_batches or not passed:
                yield from batches
                return self._epochs.resume_at(epoch + 1)

    def _save_rng_state(self, output_dir: str) -> None:
        """Save the loader's state too. The Trainer calls this on each rank, at each checkpoint."""
        super()._save_rng_state(output_dir)
        path = Path(output_dir, _STATE_FILE.format(rank=self.args.process_index))
        torch.save(self._prepared.state_dict(), path)

    def _read_state(self, checkpoint: str | None) -> dict[str, Any] | None:
        if checkpoint is not None and not self.args.ignore_data_skip:
            for rank in (self.args.process_index, 0):  # The job may have had fewer ranks.
                path = Path(checkpoint, _STATE_FILE.format(rank=rank))
                if path.is_file():
                    return torch.load(path, weights_only=True)
        return None

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._checkpoint = kwargs.get("resume_from_checkpoint")
        self._saved_state = self._read_state(self._checkpoint)
        if hasattr(Trainer, "get_resumed_dataloader"):
            return super()._inner_training_loop(*args, **kwargs)
        # Older releases have no such hook. They call this function, which would go back to torch's
        # engine.
        theirs = trainer.skip_first_batches

        def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
            is_ours = isinstance(getattr(dataloader, "base_dataloader", None), DataLoader)
            skip = self.get_resumed_dataloader if is_ours else theirs
            return skip(dataloader, num_batches)

        trainer.skip_first_batches = skip_first_batches
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            trainer.skip_first_batches = theirs

    def get_total_train_batch_size(self, args: Any) -> int:
        total = super().get_total_train_batch_size(args)
        size = mean_batch_size(self.train_loader)
        if size is None:
            return total
        if self.accelerator.split_batches:
            return size * args.gradient_accumulation_steps
        return total // self._train_batch_size * size

    def num_examples(self, dataloader: Any) -> int:
        loader = getattr(dataloader, "base_dataloader", None)
        if isinstance(loader, DataLoader):
            sampler = config_of(loader).index_sampler
            if isinstance(sampler, plans.PlannedSampler):
                return sampler._core.samples_per_epoch()
        return super().num_examples(dataloader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the batches of `eval_dataset`, which may be our loader, or of `eval_loader`."""
        loader = self._loader_for(eval_dataset)
        if loader is not None:
            return self._prepared_for_evaluation(loader)
        with self._keeping_columns():
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loader = self._loader_for(test_dataset)
        if loader is not None:
            return self._prepared_for_evaluation(loader)
        with self._keeping_columns():
            return super().get_test_dataloader(test_dataset)

    def predict(self, test_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Predict on `test_dataset`, which may be our loader, and by default is `eval_loader`."""
        if test_dataset is None and self.eval_loader is None:
            raise ValueError(
                "predict() needs a dataset or a loader, since this trainer has no eval_loader."
            )
        return super().predict(test_dataset, *args, **kwargs)

    def _loader_for(self, subject: Any) -> DataLoader[Any] | None:
        if isinstance(subject, DataLoader):
            return subject
        if self.eval_loader is None:
            return None
        if subject is None or subject is self.eval_loader.dataset:
            return self.eval_loader
        return None

    def _prepared_for_evaluation(self, loader: DataLoader[Any]) -> Any:
        # Persistent workers are kept with it.
        if self._evaluation is None or self._evaluation.loader is not loader:
            self._evaluation = Evaluation(
                self.accelerator, loader, self.args.eval_use_gather_object
            )
        return self._evaluation.restarted()

    @contextlib.contextmanager
    def _keeping_columns(self) -> Iterator[None]:
        """Keep the fields that the model doesn't take.

        The user's collate function gets whole samples in training, and may need them.
        """
        before = self.args.remove_unused_columns
        if self._collates_as_loader and self.data_collator is not data.default_collate:
            self.args.remove_unused_columns = False
        try:
            yield
        finally:
            self.args.remove_unused_columns = before

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        evaluation = self._evaluation
        if evaluation is None or dataloader is not evaluation.prepared:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        with self._gathering_by(evaluation):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        loss = evaluation.loss_for_each_label()
        if loss is not None:
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = loss
        predictions, labels = evaluation.in_dataset_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels)

    @contextlib.contextmanager
    def _gathering_by(self, evaluation: Evaluation) -> Iterator[None]:
        """Have the Trainer's loop gather, average and score as this evaluation needs."""
        gather, score = self.gather_function, self.compute_metrics
        averages = self.args.average_tokens_across_devices
        self.gather_function, self._is_evaluating = evaluation.gather, True
        if score is not None and not self.args.batch_eval_metrics:
            self.compute_metrics = evaluation.scoring_by(score)
        if evaluation.has_a_share_for_each_rank:
            # Each batch is weighed by its own samples, so its loss must be its own mean.
            self.args.average_tokens_across_devices = False
        try:
            yield
        finally:
            self.gather_function, self.compute_metrics, self._is_evaluating = gather, score, False
            self.args.average_tokens_across_devices = averages

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._packed_rows.check(model, inputs)
        return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._packed_rows.check(model, inputs)
        samples, row_labels = samples_in(inputs), labels_in_row(inputs)
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if self._evaluation is not None and self._is_evaluating:
            self._evaluation.note_step(None if loss is None else samples)
            if loss is not None and row_labels is not None:
                self._evaluation.note_row(float(loss), row_labels)
        return loss, logits, labels


def _left_after_other_ranks(sampler: Any, stored: LoaderState) -> int | None:
    """Count this rank's batches in the rest of the epoch, if any of it ran on other ranks."""
    snapshot = stored.feed_position and stored.feed_position.snapshot
    if not (isinstance(sampler, plans.PlannedSampler) and snapshot and snapshot.iterators[0]):
        return None
    return plans.left_after_other_ranks(sampler, pickle.loads(snapshot.iterators[0]))
