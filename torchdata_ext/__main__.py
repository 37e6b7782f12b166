import sys

from torchdata_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
