"""Storage of ranked images within a budget, under `memory.codec`."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import batched, chain
from typing import NamedTuple, cast

import numpy as np

from svcil_jax.classifier.config import MemoryConfig
from svcil_jax.classifier.task import ExemplarSet, Task
from svcil_jax.data.tiled_images import TiledImages
from svcil_jax.data.tiles import (
    Tile,
    encode_tile,
    get_tile_capacity,
    is_compressible,
    map_on_threads,
)

# From the rows of one class and a quota to at most that many of those rows, best first.
type Selector = Callable[[np.ndarray, int], np.ndarray]
type _Group = tuple[int, ...]  # the rows that share a tile


class ImageBudget(NamedTuple):
    """The capacity of a memory of images.

    Attributes:
        quota: The number of images that each class gets at least, if it has that many.
        max_bytes: A size that holds `quota` raw images of each class, and that compressed images
            fill. With None, no class exceeds `quota`.
        reserved_bytes: The part of `max_bytes` that each image needs for other data.
    """

    quota: int
    max_bytes: int | None = None
    reserved_bytes: int = 0


def store_exemplars(
    config: MemoryConfig, task: Task, select: Selector, budget: ImageBudget
) -> tuple[ExemplarSet, np.ndarray]:
    """Store the best of a task's examples and exemplars, about equally many of each class.

    Args:
        config: Gives the codec and its quality.
        task: Its examples are the original images.
        select: Ranks a class. For compressed images it is called with growing quotas, and only
            for the classes that have examples in `task`: the others keep their order.
        budget: The capacity.

    Returns:
        The exemplars, and their rows. All rows index `task.append_exemplars()`.
    """
    images, labels = task.append_exemplars()
    class_rows = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    # Under a cap, tiny images in tiles could not always shrink to the raw quota.
    is_too_small = budget.max_bytes and not is_compressible(images.shape[1:])
    if config.codec == "raw" or is_too_small:
        rows = np.concatenate([select(rows, budget.quota) for rows in class_rows])
        return ExemplarSet(np.asarray(images[rows]), labels[rows]), rows

    packer = _TilePacker(task, images, config.quality, budget)
    entries = chain.from_iterable(map(packer.get_tiles, chain(*packer.pack(class_rows, select))))
    ordered = sorted(entries, key=lambda entry: (labels[entry[0][0]], not entry[1].is_compressed))
    groups, tiles = zip(*ordered, strict=True)
    rows = np.concatenate(groups)
    if not any(tile.is_compressed for tile in tiles):
        return ExemplarSet(np.asarray(images[rows]), labels[rows]), rows
    return ExemplarSet(cast(np.ndarray, TiledImages(tiles, images.shape[1:])), labels[rows]), rows


class _TilePacker:
    """Finds the largest quota whose tiles fit a budget. It encodes each group of rows once."""

    def __init__(self, task: Task, images: np.ndarray, quality: int, budget: ImageBudget) -> None:
        self._images, self._quality, self._budget = images, quality, budget
        self._example_count = len(task.labels)
        self._capacity = get_tile_capacity(images.shape[1:])
        self._tiles: dict[_Group, list[Tile]] = {}
        self._stored_tiles: dict[int, Tile] = {}  # the compressed ones, by their first row
        if task.exemplars and isinstance(stored := task.exemplars.images, TiledImages):
            pairs = zip((stored.offsets + self._example_count).tolist(), stored.tiles, strict=True)
            self._stored_tiles = {row: tile for row, tile in pairs if tile.is_compressed}

    def pack(self, class_rows: list[np.ndarray], select: Selector) -> list[list[_Group]]:
        """Return the groups to store of each class."""
        min_quota, max_bytes, _ = self._budget

        def rank_classes(quota: int) -> list[list[_Group]]:
            return [self._rank_groups(rows, select, quota) for rows in class_rows]

        def truncate_classes(quota: int) -> list[list[_Group]]:
            plans = [self._truncate(groups, quota) for groups in rankings]
            self._encode(chain(*plans))
            return plans

        def count_total_bytes(quota: int) -> int:
            return self._count_bytes(chain(*truncate_classes(quota)))

        if max_bytes is None:
            rankings = rank_classes(min_quota)
            return truncate_classes(min_quota)
        # The compression ratio is unknown, and ranking or encoding every image can be slow.
        max_quota, max_class_size = min_quota, max(map(len, class_rows))
        while True:
            max_quota *= 2
            rankings = rank_classes(max_quota)
            if count_total_bytes(max_quota) > max_bytes:
                break
            if max_quota >= max_class_size:
                return truncate_classes(max_quota)
        larger_quotas = range(min_quota + 1, max_quota)
        quota = min_quota + bisect_right(larger_quotas, max_bytes, key=count_total_bytes)
        return self._fill_leftover(rankings, truncate_classes(quota), quota, max_bytes)

    def get_tiles(self, group: _Group) -> Iterable[tuple[_Group, Tile]]:
        """Return the tiles of an encoded `group`, each with its rows."""
        tiles = self._tiles[group]
        return zip(batched(group, len(tiles[0]), strict=True), tiles, strict=True)

    def _rank_groups(self, rows: np.ndarray, select: Selector, quota: int) -> list[_Group]:
        """Divide a class into groups, best first. Stored tiles keep their rows and their order."""
        starts = [row for row in rows.tolist() if row in self._stored_tiles]
        stored = [tuple(range(row, row + len(self._stored_tiles[row]))) for row in starts]
        ranked = select(rows, quota) if rows[0] < self._example_count else rows
        stored_mask = np.isin(ranked, [*chain(*stored)])
        new = [*batched(ranked[~stored_mask].tolist(), self._capacity, strict=False)]
        # Stored and new groups interleave in the proportion in which the ranking has their rows.
        stored_ranks = np.append(np.flatnonzero(stored_mask), len(ranked))
        stored_offsets = np.cumsum([0, *map(len, stored)])[:-1]
        new_ranks = np.flatnonzero(~stored_mask)[:: self._capacity]
        ranks = np.append(stored_ranks.take(stored_offsets, mode="clip"), new_ranks)
        groups = stored + new
        return [groups[index] for index in np.argsort(ranks, kind="stable")]

    def _truncate(self, groups: list[_Group], quota: int) -> list[_Group]:
        """Return the first `quota` rows of `groups`, rounded to a whole stored tile if possible."""
        count = 0
        for index, group in enumerate(groups):
            if count >= quota:
                return groups[:index]
            if count + len(group) > quota:
                is_underfilled = count < max(self._budget.quota, quota / 2)
                if is_underfilled or group[0] not in self._stored_tiles:
                    return [*groups[:index], group[: quota - count]]
                return groups[: index + 1] if 2 * (quota - count) > len(group) else groups[:index]
            count += len(group)
        return groups

    def _fill_leftover(
        self, rankings: list[list[_Group]], plans: list[list[_Group]], quota: int, max_bytes: int
    ) -> list[list[_Group]]:
        """Extend the smallest classes by one image or stored tile each, where that fits."""
        leftover = max_bytes - self._count_bytes(chain(*plans))
        for index in np.argsort([*map(_count_rows, plans)], kind="stable"):
            plan, quotas = plans[index], range(quota + 1, quota + 2 * self._capacity)
            candidates = (self._truncate(rankings[index], larger) for larger in quotas)
            extended = next((x for x in candidates if _count_rows(x) > _count_rows(plan)), plan)
            self._encode(extended)
            if (extra_bytes := self._count_bytes(extended) - self._count_bytes(plan)) <= leftover:
                plans[index], leftover = extended, leftover - extra_bytes
        return plans

    def _count_bytes(self, groups: Iterable[_Group]) -> int:
        tiles = chain.from_iterable(self._tiles[group] for group in groups)
        return sum(tile.byte_count + len(tile) * self._budget.reserved_bytes for tile in tiles)

    def _encode(self, groups: Iterable[_Group]) -> None:
        missing = [group for group in groups if group not in self._tiles]
        self._tiles.update(zip(missing, map_on_threads(self._encode_group, missing), strict=True))

    def _encode_group(self, group: _Group) -> list[Tile]:
        if stored := self._stored_tiles.get(group[0]):
            return [stored.select_images(np.arange(len(group)), self._quality)]
        images = np.asarray(self._images[np.array(group)])
        tile = encode_tile(images, self._quality)
        if tile.is_smaller_than_raw or self._budget.max_bytes is None:
            return [tile]
        return [*map(Tile.from_raw_image, images)]


def _count_rows(groups: list[_Group]) -> int:
    return sum(map(len, groups))
