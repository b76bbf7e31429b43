"""Exercise 4: a score that compares tokenizers. Check it with `python -m exercises.check 4`."""


def bits_per_byte(loss: float, tokens: int, text: str) -> float:
    """The model's total surprise at a text, in bits, divided by the text's size in UTF-8 bytes.

    The text has `tokens` tokens, and `loss` is their mean cross-entropy, by the natural logarithm.
    """
    raise NotImplementedError
