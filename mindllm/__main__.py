"""`python -m mindllm`."""

import sys

from mindllm.cli import main

if __name__ == "__main__":
    sys.exit(main())
