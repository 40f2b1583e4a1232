import sys

from fp8debug.cli import main

sys.exit(main())
