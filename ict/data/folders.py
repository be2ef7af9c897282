"""Several folders of photos as one, and which of them a source of labels means."""

import os
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

from ict.data.folder import PhotoFolder
from ict.data.names import may_be_one_photo
from ict.data.scenes import LabelSource
from ict.errors import IctError

Found = dict[str, str]  # from the name that a source gives a photo, to its key in `paths`


class PhotoFolders:
    """Photos by their paths under `root`, the nearest folder that holds all the folders."""

    def __init__(self, given: Sequence[PhotoFolder], brought: Sequence[PhotoFolder] = ()) -> None:
        """`brought` are sources' own folders. Other sources' names are looked up there only if none is given."""
        folders = {folder.root.resolve(): folder for folder in (*brought, *given)}
        self.searched = {folder.root.resolve(): folder for folder in given or brought}
        self.root = Path(os.path.commonpath(list(folders) or [Path.cwd()]))
        self.paths: dict[str, Path] = {}
        for place, folder in folders.items():
            prefix = self._prefix(place)
            self.paths |= {prefix + name: path for name, path in folder.paths.items()}
        self._resolved = cache(Path.resolve)

    def __str__(self) -> str:
        return " or ".join(str(folder.root) for folder in self.searched.values())

    def _prefix(self, place: Path) -> str:
        return "".join(f"{part}/" for part in place.relative_to(self.root).parts)

    @cached_property
    def _keys(self) -> dict[Path, str]:
        return {self._resolved(path.parent) / path.name: key for key, path in self.paths.items()}

    def key_of(self, path: Path) -> str | None:
        """The key of this very file."""
        return self._keys.get(self._resolved(path.parent) / path.name)

    def find_all(self, sources: Sequence[LabelSource]) -> list[Found]:
        """Each source's photos. Names are looked up together, so that two sources' photos never share a key."""
        names = [entry.name for source in sources if not source.photo_folder for entry in source.entries]
        by_folder = {}
        for place, folder in self.searched.items():
            prefix = self._prefix(place)
            by_folder[place] = {name: prefix + key for name, key in folder.find_all(names).items()}
        return [self._own(source) if source.photo_folder else self._named(source, by_folder) for source in sources]

    def _own(self, source: LabelSource) -> Found:
        return {entry.name: key for entry in source.entries if entry.path and (key := self.key_of(entry.path))}

    def _named(self, source: LabelSource, by_folder: Mapping[Path, Found]) -> Found:
        """Of folders that hold other photos under the same names, the source means the one that is nearest to it."""
        names, location = {entry.name for entry in source.entries}, source.path.resolve()
        matches = {place: {name: found[name] for name in found if name in names} for place, found in by_folder.items()}
        if len(matches) == 1:
            return matches.popitem()[1]

        def rank(place: Path) -> tuple[bool, int]:
            paths_agree = all(may_be_one_photo(name, str(self.root / key)) for name, key in matches[place].items())
            return paths_agree, len(Path(os.path.commonpath([place, location])).parts)

        found: Found = {}
        ranks: dict[str, tuple[bool, int]] = {}  # of the folder in which each name was found
        for place in sorted(matches, key=rank, reverse=True):
            own, own_rank = matches[place], rank(place)
            clashes = [name for name, key in own.items() if found.get(name, key) != key]
            if not clashes:
                found |= own
                ranks = dict.fromkeys(own, own_rank) | ranks
            elif ranks[name := clashes[0]] == own_rank:
                raise IctError(
                    f"{name!r} in {source.path} could be {self.paths[found[name]]} or {self.paths[own[name]]}. "
                    "Move the labels into their photos' folder, or write that folder before each name."
                )
        return found
