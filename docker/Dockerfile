# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t warmchat:cpu .
#   docker build -f docker/Dockerfile --target cuda -t warmchat:cuda .

FROM node:22-bookworm-slim AS web
WORKDIR /source/web
COPY web/ ./
RUN npm ci --ignore-scripts --include=dev && npm run build

FROM python:3.11-slim-bookworm AS python
ENV PATH=/opt/warmchat/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

FROM python AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY server/ server/
COPY --from=web /source/server/warmchat/static/ server/warmchat/static/
RUN WARMCHAT_SKIP_WEB=1 pip wheel --no-deps --wheel-dir /wheel .

FROM python AS environment
COPY constraints.txt /constraints.txt
RUN python -m venv /opt/warmchat

FROM environment AS cpu-packages
RUN pip install -c /constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY --from=wheel /wheel/ /wheel/
ARG EXTRAS=""
RUN pip install -c /constraints.txt "$(echo /wheel/*.whl)${EXTRAS:+[$EXTRAS]}"

# PyPI's torch brings the CUDA libraries and Triton, and the container runtime brings the driver.
FROM environment AS cuda-packages
RUN pip install -c /constraints.txt torch
COPY --from=wheel /wheel/ /wheel/
ARG EXTRAS=""
RUN pip install -c /constraints.txt "$(echo /wheel/*.whl)${EXTRAS:+[$EXTRAS]}"

FROM python AS runtime
RUN useradd --uid 10001 --user-group --create-home warmchat && install -d -o warmchat -g warmchat /data
ENV WARMCHAT_HOST=0.0.0.0 \
    WARMCHAT_PORT=8000 \
    WARMCHAT_DATA_DIR=/data/sessions \
    WARMCHAT_CACHE_DIR=/data/cache \
    HF_HOME=/data/models \
    NUMBA_CACHE_DIR=/data/numba \
    TRITON_CACHE_DIR=/data/triton
VOLUME /data
EXPOSE 8000
# Not /ready: a restart cures neither a long download nor a Redis that is away.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['WARMCHAT_PORT'])); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
# With no shell in between, SIGTERM reaches the server, which hands its replies over.
ENTRYPOINT ["warmchat"]
CMD ["serve"]

FROM runtime AS cuda
# Triton builds its launcher in C at run time. The base image has Python.h, and the last command checks for both.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility WARMCHAT_DEVICE=cuda
COPY --from=cuda-packages /opt/warmchat /opt/warmchat
RUN python -c "import sys; from warmchat.runners.cuda.toolchain import triton_obstacle; sys.exit(triton_obstacle())"
USER 10001:10001

FROM runtime AS cpu
COPY --from=cpu-packages /opt/warmchat /opt/warmchat
USER 10001:10001
