import sys

from embrax.demo.command import main

if __name__ == "__main__":
    sys.exit(main())
