"""Other people's libraries under both loaders.

`make clients` runs these; the default suite doesn't.
"""

import os
import tempfile

# Nothing here may reach a network.
os.environ.update(
    HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1"
)
os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", AWS_EC2_METADATA_DISABLED="true")

_CACHE = tempfile.TemporaryDirectory(prefix="index-cache-")  # Not the user's own.
os.environ["TORCHDATA_EXT_CACHE"] = _CACHE.name
