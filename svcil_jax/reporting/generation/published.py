"""The scores published in Tables 1 and 2 of Togo et al. (arXiv 2403.18258)."""

from itertools import product

_VARIANTS = list(product(("finetune", "ewc"), ("none", "new_class", "noise")))
# For each variant: the forgotten, retained and new scores, in hundredths.
_SCORES = {
    ("mnist", 9, 1): "84 90 35, 06 91 55, 11 91 38, 87 90 16, 05 91 28, 10 91 19",
    ("mnist", 9, 2): "82 93 46, 06 96 55, 14 93 49, 86 93 27, 05 92 43, 10 93 39",
    ("mnist", 8, 2): "77 93 47, 02 93 56, 25 93 49, 76 93 29, 01 92 41, 22 93 39",
    ("mnist", 8, 1): "78 91 35, 09 91 53, 15 91 38, 81 91 16, 09 91 26, 14 92 18",
    ("fashion_mnist", 9, 0): "94 62 48, 00 63 56, 17 61 52, 92 62 17, 00 63 28, 08 62 30",
    ("fashion_mnist", 9, 1): "93 66 28, 27 66 55, 24 66 29, 92 66 15, 25 65 43, 16 66 19",
    ("fashion_mnist", 8, 1): "82 66 28, 13 66 40, 32 66 29, 84 66 15, 12 67 41, 27 70 19",
    ("fashion_mnist", 8, 0): "76 63 50, 01 64 55, 21 63 53, 83 63 18, 02 64 27, 20 64 31",
}


def get_published_scores(dataset: str, pair: list[int] | None) -> dict[tuple, list[float]]:
    """Look up the paper's scores.

    Args:
        dataset: The name of the data set.
        pair: The indices of the forgotten and the new class.

    Returns:
        The forgotten, retained and new scores by (method, surrogate), or {} if there are none.
    """
    if not pair or not (text := _SCORES.get((dataset, pair[0], pair[1]))):
        return {}
    rows = ([int(cell) / 100 for cell in row.split()] for row in text.split(","))
    return dict(zip(_VARIANTS, rows, strict=True))
