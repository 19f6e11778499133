# The controller. Build from the repository's root: docker build -f deploy/Dockerfile -t dumpd .
ARG BASE=python:3.11-slim
FROM ${BASE}

# torch's default wheel brings gigabytes of CUDA, which a controller never uses.
ARG TORCH="torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu"
RUN pip install --no-cache-dir ${TORCH}

COPY pyproject.toml README.md constraints.txt /source/
COPY dumpd /source/dumpd
COPY client /source/client
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[dask]' \
    && rm -r /source \
    && install --directory --owner 10001 --group 10001 --mode 2770 /dumps

# By number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
ENV DUMPD_DIR=/dumps
WORKDIR /dumps
EXPOSE 7460 7461
ENTRYPOINT ["dumpd"]
# It refuses to start without DUMPD_TOKEN or DUMPD_TOKEN_FILE.
CMD ["serve", "--host", "0.0.0.0", "--log-format", "json"]
