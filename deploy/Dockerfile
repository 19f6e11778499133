# The controller. Build from the repository's root: docker build -f deploy/Dockerfile -t dumpd .
ARG BASE=python:3.11-slim

# The kernels are compiled in a stage of their own, so that the image gets them and no compiler.
FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY pyproject.toml README.md /source/
COPY dumpd /source/dumpd
COPY client /source/client
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source

FROM ${BASE}

# torch's default wheel brings gigabytes of CUDA, which a controller never uses.
ARG TORCH="torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu"
RUN pip install --no-cache-dir ${TORCH}

COPY --from=build /wheels /wheels
COPY constraints.txt /wheels/
RUN pip install --no-cache-dir --constraint /wheels/constraints.txt "$(echo /wheels/dumpd-*.whl)[dask]" && rm -r /wheels
# setuptools leaves out kernels that fail to compile, and such an image must not be built.
RUN python -c "from dumpd.kernels import _memory, _pair, _softmax, _summary"
RUN install --directory --owner 10001 --group 10001 --mode 2770 /dumps

# By number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
ENV DUMPD_DIR=/dumps
WORKDIR /dumps
EXPOSE 7460 7461
ENTRYPOINT ["dumpd"]
# It refuses to start without DUMPD_TOKEN or DUMPD_TOKEN_FILE.
CMD ["serve", "--host", "0.0.0.0", "--log-format", "json"]
