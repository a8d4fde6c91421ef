import sys

from bimetal.cli import main

sys.exit(main())
