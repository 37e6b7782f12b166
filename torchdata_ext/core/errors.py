"""The errors for wrong file contents, and for datasets that can't be loaded rightly."""

from torchdata_ext.core.display import printable


class DataError(ValueError):
    """This error means that a file's content is wrong.

    Its message names the file, the place and the remedy.
    """

    def __init__(self, *args: object) -> None:
        # A file's name may have control characters, which would drive the terminal that shows the
        # traceback.
        super().__init__(*(printable(one) if isinstance(one, str) else one for one in args))


class Mismatch(DataError):
    """This error means that files or datasets are each sound, but don't agree.

    The same place or number means one thing in one of them, and another in the next.
    """


class UnsafeDataset(RuntimeError):
    """The dataset's samples would be wrong.

    That is no one sample's fault, so it is neither retried nor skipped.
    """
