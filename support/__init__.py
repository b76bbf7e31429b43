"""The library that the scripts call for input and output, hardware and bookkeeping. A learner may skip all of it.

cli        flags, messages, the chat's terminal, and installing
files      a path or URL to text or rows, and safe writing
demo       the default text and chats
corpus     text to token files
chats      rows to conversations
machine    devices, precision, memory and processes
runs       what a run checks, prints, logs and saves
shortcuts  what --fast turns on, and nothing else does
"""


class UserError(ValueError):
    """A mistake in the flags or the files. A script ends with its message alone, where a bug ends in a traceback."""
