# docs/install.md says how to use this, with compose.yaml.
# There is no CUDA base image: torch brings CUDA's libraries, and the NVIDIA Container Toolkit mounts the driver.
FROM python:3.11-slim-bookworm

# v41 compiles its host libraries at its first start. Debian keeps only the newest g++, so it cannot be pinned.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1000 --create-home v41 && install -d -o v41 -g v41 -m 700 /var/lib/v41 /var/cache/v41

# The 8 GB of packages come first, so that a change to v41 alone reuses their layer.
WORKDIR /opt/v41
COPY requirements.lock recipe/v41/plugin/launcher/vllm.lock ./
RUN pip install --no-cache-dir --no-deps --require-hashes --only-binary :all: -r requirements.lock -r vllm.lock
COPY pyproject.toml ./
COPY configs configs/
COPY csrc csrc/
COPY recipe recipe/
RUN pip install --no-cache-dir --no-deps --no-build-isolation .

USER 1000
WORKDIR /home/v41
ENV V41_CACHE_DIR=/var/cache/v41 XDG_STATE_HOME=/var/lib NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME ["/var/cache/v41", "/var/lib/v41"]
EXPOSE 8000

# /health answers 503 while the model loads, which takes as long as the disk does.
HEALTHCHECK --interval=30s --timeout=10s --start-period=1h \
    CMD ["python", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]

# With --device cuda, a container that was given no GPU fails instead of serving from the CPU.
ENTRYPOINT ["v41"]
CMD ["serve", "--model", "/models", "--device", "cuda", "--host", "0.0.0.0", "--offline"]
