"""A job that notes what each rank was given, waits for SIGTERM, and then takes a while to save."""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
output, rank = Path(sys.argv[-1].removeprefix("--out=")), os.environ.get("RANK", "0")
variables = {name: value for name, value in os.environ.items() if name.startswith(("NEURON", "TORCH", "FI_", "GLOO"))}
token = hashlib.sha256(os.environ["HF_TOKEN"].encode()).hexdigest()
(output / f"given-{rank}").write_text(json.dumps({"words": sys.argv[1:-1], "token": token, "variables": variables}))
(output / f"ready-{rank}").touch()
signal.sigwait([signal.SIGTERM])
time.sleep(float(os.environ["SECONDS_TO_SAVE"]))
(output / f"saved-{rank}").touch()
