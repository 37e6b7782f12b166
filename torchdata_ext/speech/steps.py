"""Finding our own transforms in a dataset's list, so that they can share one piece of memory."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchdata_ext.core.arrays import Array
from torchdata_ext.speech.features import Features
from torchdata_ext.speech.masks import Masks, SpecAugment, draw_masks

Step = Callable[[Any], Any]


class MaskedFeatures:
    """This is a step that makes features, together with any `SpecAugment` right after it, which masks them in place."""

    def __init__(self, features: Features) -> None:
        self._features, self.key = features, features._key
        self.augments: list[SpecAugment] = []
        self.extractor = functools.cache(lambda rate: features._extractor(rate, features.mean, features.std))
        """Gives the extractor for a sample rate."""

    def draw(self) -> list[Masks]:
        """Draw one sample's masks. Drawing when the sample is made keeps the order that separate steps would have."""
        return [draw_masks(augment) for augment in self.augments]

    def mask(self, features: Array, drawn: list[Masks]) -> None:
        for masks in drawn:
            masks.apply(features, self.key)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        made = self._features(sample)
        self.mask(made[self.key].numpy(), self.draw())
        return made


def fused(steps: Sequence[Step]) -> list[Step]:
    """Return steps that do the same, with ours as `MaskedFeatures`. One with a user's `__call__` stays as it is."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Features) and type(step).__call__ is Features.__call__:
            result.append(MaskedFeatures(step))
        elif _only_masks(step) and result and isinstance(result[-1], MaskedFeatures):
            result[-1].augments.append(step)  # type: ignore[arg-type]
        else:
            result.append(step)
    return result


def _only_masks(step: Step) -> bool:
    return isinstance(step, SpecAugment) and type(step).__call__ is SpecAugment.__call__
