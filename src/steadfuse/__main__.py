import sys

from steadfuse.cli import main

sys.exit(main())
