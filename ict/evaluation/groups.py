"""Questions that share a photo are not independent, so they are resampled together."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ict.scoring.results import Item
from ict.scoring.yes_no import Array


def photo_groups(items: Sequence[Item]) -> Array:
    """A number for each question, equal for questions that are linked by shared photos.

    A photo that most questions show beside others, such as a reference, links nothing.
    """
    shown = [[item.photo, *(item.more_photos or [])] for item in items]
    uses = Counter(photo for photos in shown for photo in set(photos))
    shown = [[photo for photo in photos if 2 * uses[photo] <= len(items)] or photos for photos in shown]
    parent = {photo: photo for photo in uses}

    def root(photo: str) -> str:
        while parent[photo] != photo:
            parent[photo] = parent[parent[photo]]
            photo = parent[photo]
        return photo

    for first, *others in shown:
        for other in others:
            parent[root(other)] = root(first)
    return np.unique([root(photos[0]) for photos in shown], return_inverse=True)[1]
