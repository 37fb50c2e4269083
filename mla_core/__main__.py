"""`python -m mla_core` is `mla-core`."""

import sys

from mla_core.cli import main

sys.exit(main())
