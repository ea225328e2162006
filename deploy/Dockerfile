# From the repository's root: docker build -f deploy/Dockerfile -t jaxserve .
# This file has not been built or run.
FROM python:3.12-slim

# JAX's wheels bring CUDA, so the host needs only its driver: 580 or newer for cuda13.
ARG CUDA=cuda13
COPY pyproject.toml README.md /source/
COPY jaxserve /source/jaxserve
RUN pip install --no-cache-dir "/source[${CUDA}]" \
    && useradd --uid 1000 --create-home jaxserve \
    && install -d -o jaxserve /data

USER 1000
ENV HF_HOME=/data/huggingface NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /data
EXPOSE 8000 8001 8002
ENTRYPOINT ["jaxserve", "serve", "--host=0.0.0.0", "--compile-cache-dir=/data/programs"]
