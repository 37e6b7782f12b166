import pytest

from torchdata_ext.kernels import extension


@pytest.fixture(params=range(3), ids=["baseline", "avx2", "avx512"])
def both(request, monkeypatch):
    """`both(call)` gives what the call returns with one instruction set's kernels, and with their
    twins.
    """
    if extension.level is None or request.param > extension.level:
        pytest.skip("no kernels for that instruction set")

    def run(call):
        results = []
        for level in (None, request.param):
            monkeypatch.setattr(extension, "level", level)
            results.append(call())
        return results[::-1]

    return run


@pytest.fixture
def calls(monkeypatch):
    """The names of the compiled functions that have been called."""
    if extension.level is None:
        pytest.skip("no kernels")
    names = []
    for name in ("features", "pcm", "pieces", "rows", "place", "boxes", "densify"):

        def call(*arguments, name=name, function=getattr(extension.compiled, name)):  # noqa: B008
            names.append(name)
            return function(*arguments)

        monkeypatch.setattr(extension.compiled, name, call)
    return names
