"""Search for the stored samples that are most similar to a query."""

from typing import Any

import numpy as np

from svcil_jax.classifier.features import dequantize_features
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.model.samples import SampleTable

_MAX_CHUNK_ELEMENTS = 2**24


def find_neighbors(
    bank: FeatureBank, samples: SampleTable, queries: np.ndarray, count: int
) -> list[list[dict[str, Any]]]:
    """Find the nearest samples of all classes by exact search.

    Args:
        bank: The stored features. Merged rows are skipped, because they have no id.
        samples: Supplies the ids and labels.
        queries: Quantized features.
        count: The maximum number of neighbors of each query.

    Returns:
        For each query, its neighbors' `id`, `label` and cosine `similarity`, the nearest first.
    """
    merged_mask = bank.sample_counts > 1
    count = min(count, int((~merged_mask).sum()))
    chunk_size, neighbors = max(_MAX_CHUNK_ELEMENTS // len(bank.labels), 1), []
    for start in range(0, len(queries), chunk_size):
        cosines = dequantize_features(queries[start : start + chunk_size]) @ bank.points.T
        cosines[:, merged_mask] = -np.inf
        for similarities in cosines:
            rows = np.argpartition(-similarities, count - 1)[:count]
            rows = rows[np.lexsort((rows, -similarities[rows]))]
            neighbors.append(
                [
                    {
                        "id": sample_id,
                        "label": samples.classes[bank.labels[row]],
                        "similarity": round(min(float(similarities[row]), 1.0), 6),
                    }
                    for row, sample_id in zip(rows, samples.get_ids(bank.hashes[rows]), strict=True)
                ]
            )
    return neighbors
