import sys

from calsweep.cli import main

sys.exit(main())
