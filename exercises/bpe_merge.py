"""Exercise 1: one step of byte-pair encoding. Check it with `python -m exercises.check 1`."""


def commonest_pair(ids: list[int]) -> tuple[int, int]:
    """The two ids that most often stand side by side, in that order. If several pairs tie, any of them will do.

    In [1, 2, 3, 1, 2], that is (1, 2). There are at least two ids.
    """
    raise NotImplementedError


def merge(ids: list[int], pair: tuple[int, int], new_id: int) -> list[int]:
    """A new list, in which each occurrence of the pair, from left to right, is replaced by `new_id`.

    merge([1, 2, 3, 1, 2], (1, 2), 9) is [9, 3, 9].
    """
    raise NotImplementedError
