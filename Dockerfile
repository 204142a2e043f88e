# CPU:  docker build -t seqaudit .
# CUDA: docker build -t seqaudit:cuda --build-arg ACCELERATOR=cuda .
FROM python:3.14-slim AS build
ARG ACCELERATOR=cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/venv/bin:$PATH
WORKDIR /src

# Torch first, so that a change to the code reuses its layer. Its default Linux build carries CUDA.
RUN python -m venv /opt/venv \
    && case "$ACCELERATOR" in \
        cpu) pip install torch --index-url https://download.pytorch.org/whl/cpu ;; \
        cuda) pip install torch ;; \
        *) echo "ACCELERATOR must be cpu or cuda" >&2; exit 1 ;; \
    esac

COPY pyproject.toml README.md LICENSE ./
COPY seqaudit seqaudit
COPY models_store models_store
COPY workers workers
COPY app app
RUN pip install ".[cluster,onnx]"

FROM python:3.14-slim
RUN useradd --uid 10001 --no-log-init --create-home seqaudit \
    && install --directory --owner seqaudit --mode 700 /data
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH SEQAUDIT_DATA_DIR=/data PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/seqaudit
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["seqaudit"]
CMD ["serve", "--host", "0.0.0.0"]
