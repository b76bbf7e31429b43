"""Show what sft.py would learn from a file: the first chat, and then all of them as JSON Lines.

python -m support.chats FILE
"""

from support.chats import messages, read
from support.cli import arguments
from support.cli.console import note, run_script, show_json


def main() -> None:
    parser = arguments.Parser(__doc__)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE")
    add("--columns", nargs="+", metavar="NAME", help="the question's columns or keys, and then the answer's")
    add("--system", metavar="TEXT", help="the system text of the chats that have none")
    add("--encoding", type=arguments.encoding, help="of files that are not Unicode, such as cp1252")
    add("--allow-skips", action="store_true", help="go on when over a tenth of the rows cannot be used")
    args = parser.parse_args()
    for name in args.files:
        chats = read(name, args.encoding, columns=args.columns, system=args.system, allow_skips=args.allow_skips)
        note("the first chat, with what is learned in [brackets]:")
        for turn in chats[0]:
            text = turn["content"][:300].replace("\n", "\n    ") + " ..." * (len(turn["content"]) > 300)
            note(f"  {turn['role']}: " + (f"[{text}]" if messages.is_learned(turn) else text))
        for chat in chats:
            show_json({"messages": chat})


run_script(main)
