"""`python -m rlhf_nb` is the `rlhf-nb` command."""

import sys

from rlhf_nb.cli import main

sys.exit(main())
