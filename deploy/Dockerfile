# From the repository's root: docker build -f deploy/Dockerfile -t chunkseg .
FROM python:3.14-slim

COPY pyproject.toml requirements.lock README.md LICENSE* /source/
COPY chunkseg /source/chunkseg
RUN pip install --no-cache-dir --constraint /source/requirements.lock "/source[s3]" && rm -r /source
COPY deploy/cluster.sh /usr/local/bin/cluster.sh

ENV CHUNKSEG_KEYS=/keys CHUNKSEG_STATE=/data/.chunkseg-state NUMBA_CACHE_DIR=/tmp/numba MPLCONFIGDIR=/tmp/matplotlib
USER 1000:1000
WORKDIR /data
CMD ["chunkseg", "--help"]
