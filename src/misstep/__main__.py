import sys

from misstep.cli.main import main

sys.exit(main())
