"""`python -m ci.install`. The checks are in a module of their own, where their processes can import them."""

from ci.engines import processes
from ci.install.check import main

processes.exit_on_signals()
main()
