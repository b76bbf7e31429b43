"""Exercise 12: a data set that tells learning from memorising. Check it with `python -m exercises.check 12`.

Then `python -m exercises.sums` writes it into data/, once with the answers as usual and once with them backwards.
"""

from pathlib import Path

Sum = tuple[int, int]  # the two numbers to add


def split() -> tuple[list[Sum], list[Sum]]:
    """All 10,000 sums of two numbers from 0 to 99: those to train on, and about 500 to test on.

    The test must be fair. It should have all kinds of sums, and none whose answer a model could simply remember.
    """
    raise NotImplementedError


def main() -> None:
    Path("data").mkdir(exist_ok=True)
    for part, sums in zip(("train", "test"), split(), strict=True):
        for way, step in [("forwards", 1), ("backwards", -1)]:
            path = Path(f"data/sums-{way}-{part}.csv")
            path.write_text("question,answer\n" + "".join(f"{a}+{b},{str(a + b)[::step]}\n" for a, b in sums))
            print(f"wrote {len(sums):,} sums to {path}")


if __name__ == "__main__":
    main()
