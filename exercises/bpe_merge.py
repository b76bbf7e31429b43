"""Exercise 1: one step of byte-pair encoding. Check it with `python -m exercises.check 1`."""


def commonest_pair(ids: list[int]) -> tuple[int, int]:
    """The two ids that most often stand side by side, in that order. If several pairs tie, any of them will do.

    There are at least two ids, and the last two are a pair too. Return the pair itself:
    >>> commonest_pair([7, 8])
    (7, 8)

    A pair may start at any place, odd or even:
    >>> commonest_pair([5, 1, 2, 6, 1, 2, 7])
    (1, 2)

    The order matters, so (1, 2) and (2, 1) are different pairs:
    >>> commonest_pair([4, 3, 0, 4, 3, 1, 2, 1, 5])
    (4, 3)
    """
    raise NotImplementedError


def merge(ids: list[int], pair: tuple[int, int], new_id: int) -> list[int]:
    """A new list, in which each occurrence of the pair, from left to right, is replaced by `new_id`.

    Replace every occurrence, even one straight after another, and move past both of its ids:
    >>> ids = [1, 2, 1, 2, 3, 1, 2]
    >>> merge(ids, (1, 2), 9)
    [9, 9, 3, 9]

    The list that it was given stays as it is:
    >>> ids
    [1, 2, 1, 2, 3, 1, 2]

    Only the whole pair, in its order, is replaced, and the last id must not get lost:
    >>> merge([2, 1, 1, 2, 1], (1, 2), 9)
    [2, 1, 9, 1]

    Go from left to right, and use each id only once:
    >>> merge([1, 1, 1], (1, 1), 9)
    [9, 1]
    """
    raise NotImplementedError
