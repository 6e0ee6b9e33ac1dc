"""Where the command's own logs go."""

import logging
import sys
from logging.handlers import RotatingFileHandler
from pathlib import Path

from torchberry.gateway.request_log import REQUEST_LOG

LOG_BYTES, OLD_LOGS = 10 << 20, 3


def open_logs(folder: Path, requests_to_stdout: bool) -> None:
    events = _rotating(folder / "torchberry.log")
    events.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("torchberry").handlers = [events, logging.StreamHandler()]
    logging.getLogger("torchberry").propagate = REQUEST_LOG.propagate = False
    REQUEST_LOG.setLevel(logging.INFO)
    if requests_to_stdout:
        REQUEST_LOG.handlers = [logging.StreamHandler(sys.stdout)]
    else:
        REQUEST_LOG.handlers = [_rotating(folder / "requests.log")]


def _rotating(file: Path) -> logging.Handler:
    return RotatingFileHandler(file, maxBytes=LOG_BYTES, backupCount=OLD_LOGS, encoding="utf-8")
