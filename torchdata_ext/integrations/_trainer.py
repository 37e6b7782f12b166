"""The Hugging Face Trainer builds a stock loader, and another when it resumes."""

from typing import Any

from torch.utils.data import IterableDataset
from transformers import Trainer, trainer

from torchdata_ext.integrations._accelerate import dispatches, prepare_loader
from torchdata_ext.loader.books import books_of
from torchdata_ext.loader.dataloader import DataLoader


class LoaderTrainer(Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that trains on `train_loader`. Evaluation is left as it is.

    To combine it with another trainer, list it first: `class Mine(LoaderTrainer, Seq2SeqTrainer)`.
    """

    def __init__(self, *args: Any, train_loader: DataLoader[Any], **kwargs: Any) -> None:
        super().__init__(*args, **{"train_dataset": train_loader.dataset, **kwargs})
        self.train_loader = train_loader

    def get_train_dataloader(self) -> Any:
        return prepare_loader(self.accelerator, self.train_loader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader.dataset, IterableDataset) or dispatches(dataloader):
            resumed = self.get_train_dataloader()
            resumed.skip_batches = num_batches
            return resumed
        books_of(dataloader.base_dataloader).checkpointer.skip(num_batches)
        return dataloader

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        if hasattr(Trainer, "get_resumed_dataloader"):
            return super()._inner_training_loop(*args, **kwargs)
        # Older releases have no such hook. They call this function, which would go back to torch's engine.
        theirs = trainer.skip_first_batches

        def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
            is_ours = isinstance(getattr(dataloader, "base_dataloader", None), DataLoader)
            return (self.get_resumed_dataloader if is_ours else theirs)(dataloader, num_batches)

        trainer.skip_first_batches = skip_first_batches
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            trainer.skip_first_batches = theirs
