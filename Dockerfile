# Targets: `full` (the default) exports and serves on a CPU, `slim` only serves, `cuda` serves on a GPU.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build-slim
WORKDIR /src
COPY requirements requirements
RUN python3 -m venv /opt/tokenmill && sh requirements/install.sh /opt/tokenmill/bin/pip requirements/slim.txt ""

FROM build-slim AS build-full
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN sh requirements/install.sh /opt/tokenmill/bin/pip requirements/full.txt "${TORCH_INDEX}"

FROM build-full AS build-cuda
RUN /opt/tokenmill/bin/pip uninstall -q -y onnxruntime && sh requirements/install.sh /opt/tokenmill/bin/pip requirements/cuda.txt ""

FROM build-slim AS package
COPY pyproject.toml README.md ./
COPY service service
RUN /opt/tokenmill/bin/pip install -q --no-deps --prefix /package .

# Every CPU's kernels, so that no container has to compile them, even with a read-only root.
RUN PYTHONPATH=service TOKENMILL_KERNEL_CACHE=/package/kernels /opt/tokenmill/bin/python -m tokenmill.kernels --all \
    && chmod -R a+rX /package/kernels

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --create-home tokenmill && install -d -o tokenmill /models
ENV PATH=/opt/tokenmill/bin:$PATH \
    TOKENMILL_HOST=0.0.0.0 \
    TOKENMILL_MODELS_DIR=/models \
    TOKENMILL_KERNEL_CACHE=/opt/tokenmill/kernels \
    HF_HOME=/models/.huggingface
COPY --from=package /package /opt/tokenmill
USER 10001
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=15s --start-period=30s CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ.get('TOKENMILL_PORT', 8000))); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tokenmill"]
CMD ["serve"]

FROM runtime AS slim
COPY --from=build-slim /opt/tokenmill /opt/tokenmill

FROM runtime AS cuda
ENV TOKENMILL_PROVIDER=cuda NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/tokenmill /opt/tokenmill

FROM runtime AS full
COPY --from=build-full /opt/tokenmill /opt/tokenmill
