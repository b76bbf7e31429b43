"""`python -m support.chats FILE` shows how a file is read."""

from support.chats import main
from support.cli.console import run_script

run_script(main)
