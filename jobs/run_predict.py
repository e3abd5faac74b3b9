"""`gramsld predict` as a Ray job, with the same arguments."""

import sys

from gramsld_ray.cli import main

sys.argv.insert(1, "predict")
main()
