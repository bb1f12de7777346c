# From the repository's root: docker build -f launch/Dockerfile -t REGISTRY/jaxfill .
FROM python:3.12-slim

# CUDA, cuDNN and NCCL come as wheels, so only the driver is the node's. NVIDIA's container runtime reads the
# first variable, and a device plugin without that runtime mounts the driver at the second.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1

# Add gs or s3 for buckets, as in --build-arg EXTRAS=cuda,gs.
ARG EXTRAS=cuda

# Only these are copied, so no token or .env file beside them can end up in the image.
COPY pyproject.toml README.md /src/
COPY jaxfill /src/jaxfill
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -r /src

WORKDIR /work
ENTRYPOINT ["jaxfill"]
