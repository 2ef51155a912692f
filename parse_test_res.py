"""Mean and deviation over seeds, with CoOp's flags. See `python parse_test_res.py --help`."""

import sys

from aptune.cli import main

if __name__ == "__main__":
    sys.exit(main(["parse", *sys.argv[1:]]))
