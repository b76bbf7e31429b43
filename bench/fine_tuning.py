"""What fine-tuning taught a chat model, and what it kept.

    python -m bench.fine_tuning runs/chat/ckpt_final.pt --taught bench/campsite/faq.csv --questions bench/general.csv

A taught question comes back if the greedy reply is the taught one, to the letter. A row of --questions is answered
rightly if the first 48 tokens match its must_match. bench/general.csv has 50 model-written ones of common knowledge.
"""

from pathlib import Path

import sample
from bench import ask
from extras.report import replies
from support import chats, flags
from support.console import note, run_script, show
from support.replies import turn


def main() -> None:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("ckpt")
    add("--taught", nargs="+", default=[], metavar="PATH", help="the chats that it was fine-tuned on")
    add("--questions", nargs="+", default=[], type=Path, metavar="CSV", help="columns question and must_match")
    add("--replies", action="store_true", help="print each reply")
    args = parser.parse_args()
    model, tok = sample.load(args.ckpt)

    for path in args.taught:
        taught = chats.read(path)
        wanted = [chat.pop()["content"] for chat in taught]  # which leaves each chat waiting for its last reply
        longest = max(len(tok.encode(reply)) for reply in wanted)
        right = 0
        written = replies(model, tok, taught, longest + 4)
        for said, reply in zip(written, wanted, strict=True):
            right += said == reply
            if args.replies:
                note(f"  {'right' if said == reply else 'WRONG'}: {said!r}")
        show(f"taught: {right} of {len(taught)}")
    for path in args.questions:
        rows = ask.questions(path)
        asked = [[turn("user", row["question"])] for row in rows]
        ask.score(str(path), rows, replies(model, tok, asked, 48), args.replies)


if __name__ == "__main__":
    run_script(main)
