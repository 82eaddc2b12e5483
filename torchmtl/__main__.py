"""`python -m torchmtl`, the same as the `torchmtl` command."""

import sys

from torchmtl.cli import main

if __name__ == "__main__":
    sys.exit(main())
