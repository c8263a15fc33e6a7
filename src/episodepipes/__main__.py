"""`python -m episodepipes`."""

import sys

from episodepipes.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
