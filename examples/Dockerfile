# From the top of the repository:
#   docker build -f examples/Dockerfile -t cubinet-example .
#   docker run --rm --gpus all --read-only cubinet-example

# The first stage has the DSL and a C compiler. It needs no GPU.
FROM python:3.12 AS build
ARG TARGETS=sm_90a,sm_100f
ARG KERNELS=*
COPY . /src
RUN python -m venv /opt/build \
 && /opt/build/bin/pip wheel --no-deps --wheel-dir /wheels /src \
 && /opt/build/bin/pip install "$(ls /wheels/cubinet-*.whl)[build]"
# Put your own specs in place of /src/specs.
RUN /opt/build/bin/python -m builder build /src/specs --out /artifacts --target "$TARGETS" --only "$KERNELS" \
 && /opt/build/bin/python -m builder pack /artifacts --format wheel --name cubinet_kernels --out /wheels
RUN python -m venv --without-pip /opt/serve \
 && /opt/build/bin/pip --python /opt/serve/bin/python install /wheels/*.whl

# The second has the runtime, cuda-bindings and the bundle. The host brings the driver.
FROM python:3.12-slim
COPY --from=build /opt/serve /opt/serve
COPY examples/raw_memory.py /app/raw_memory.py
ENV NVIDIA_DRIVER_CAPABILITIES=compute
USER 65532:65532
CMD ["/opt/serve/bin/python", "/app/raw_memory.py"]
