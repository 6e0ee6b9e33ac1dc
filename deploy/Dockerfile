# From the repository's root: docker build -f deploy/Dockerfile -t torchberry .
FROM python:3.11-bookworm AS build
RUN python -m venv /opt/torchberry
ENV PATH=/opt/torchberry/bin:$PATH
WORKDIR /source
COPY constraints.txt .
# torch's usual build has CUDA. For a smaller image, name the index of its CPU builds here.
ARG TORCH_INDEX=""
RUN pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim-bookworm
# tini reaps the workers of a TorchServe that has died. On a GPU, Triton needs a C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home --home-dir /data torchberry
COPY --from=build /opt/torchberry /opt/torchberry
ENV PATH=/opt/torchberry/bin:$PATH \
    HOME=/data \
    TORCHBERRY_HOST=0.0.0.0 \
    TORCHBERRY_STATE_DIR=/data/state \
    TORCHBERRY_LOG_TO_STDOUT=true
USER 1000
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=30m --timeout=10s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "torchberry"]
CMD ["serve"]
