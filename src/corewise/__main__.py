"""`python -m corewise`"""

import sys

from corewise._cli import main

if __name__ == "__main__":
    sys.exit(main())
