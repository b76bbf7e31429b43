"""Exercise 4: a score that compares tokenizers. Check it with `python -m exercises.check 4`."""


def bits_per_byte(loss: float, tokens: int, text: str) -> float:
    """The model's total surprise at a text, in bits, divided by the text's size in UTF-8 bytes.

    The text has `tokens` tokens, and `loss` is their mean cross-entropy, by the natural logarithm.

    That logarithm counts in nats. A bit is log(2) = 0.693 nats, so divide by that:
    >>> bits_per_byte(1.0, 1, "a")
    1.4427

    The total surprise is the loss times the tokens, and it is shared among the bytes:
    >>> bits_per_byte(3.0, 2, "the cafe")
    1.082

    It is not per character, and a character may take several bytes:
    >>> bits_per_byte(3.0, 2, "the café")
    0.9618
    """
    raise NotImplementedError
