"""Short content hashes, which name steps and cache entries."""

import hashlib
import json
from typing import Any


def compute_digest(*values: Any) -> str:
    """20 hexadecimal digits of the SHA-256 of the JSON-serialisable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]
