"""`python -m moorage.core.cli`, for where the `moorage` script is not on the path."""

import sys

from moorage.core.cli.main import main

sys.exit(main())
