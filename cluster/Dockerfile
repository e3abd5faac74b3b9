# From the checkout's root: docker build -f cluster/Dockerfile -t REGISTRY/gramsld-ray:0.1.0 .
# One image serves the head and the GPU workers: torch's wheel brings its own CUDA libraries.
FROM rayproject/ray:2.61.0-py314

COPY cluster/requirements.txt /tmp/requirements.txt
RUN pip install --no-cache-dir -r /tmp/requirements.txt

COPY --chown=ray pyproject.toml README.md LICENSE /tmp/source/
COPY --chown=ray gramsld_ray /tmp/source/gramsld_ray
RUN pip install --no-cache-dir /tmp/source && rm -r /tmp/source/*

ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://
