import sys

# `python -m` prepends the working directory to sys.path, where a user's `queue.py` would shadow a library.
if not sys.flags.safe_path:
    del sys.path[0]

from seqaudit.cli.main import main

sys.exit(main())
