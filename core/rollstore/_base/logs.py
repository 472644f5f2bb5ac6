"""The one logger of the core."""

import logging

logger = logging.getLogger("rollstore")
