"""`python -m cuflash demo` and `python -m cuflash info`."""

import sys

from cuflash._commands import main

if __name__ == "__main__":
    sys.exit(main())
