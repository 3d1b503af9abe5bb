import sys

from prefdata_train.cli import main

if __name__ == "__main__":
    sys.exit(main())
