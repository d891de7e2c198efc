# Built by `make image`, which supplies the context, the arguments and the secrets.
ARG BASE_IMAGE
FROM $BASE_IMAGE
USER 0

# Triton compiles C against Python's headers at run time. A base that has these
# needs no apt, and leaves nothing in the image unpinned. Any other also gets those
# of OPTIONAL that its archive has: for audio, InfiniBand and NUMA binding.
ARG OPTIONAL="ffmpeg|ibverbs-providers|librdmacm1|librdmacm1t64|numactl"
RUN if ! { command -v gcc && command -v g++ && python3 -c 'import ensurepip, os, sysconfig; \
        os.stat(sysconfig.get_path("include") + "/Python.h")'; } >/dev/null 2>&1; then \
        apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
            ca-certificates g++ python3-dev python3-venv \
            $(apt-cache pkgnames | grep -xE "$OPTIONAL") && rm -rf /var/lib/apt/lists/*; \
    fi \
    && python3 -m venv /opt/vllm \
    && useradd --uid 10001 --gid 0 --create-home vllm \
    && mkdir /home/vllm/.cache && chown 10001:0 /home/vllm/.cache && chmod -R g=u /home/vllm

ARG SERVER
# HOME and USER also serve a platform that assigns its own user id, in group 0.
# GKE mounts the driver at /usr/local/nvidia. What the base has comes before it.
ENV PATH=/opt/vllm/bin:$PATH:/usr/local/nvidia/bin:/opt/vllm/cuda/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 \
    HOME=/home/vllm USER=vllm \
    SERVER=$SERVER HEALTH_URL=http://127.0.0.1:8000/health \
    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    VLLM_NO_USAGE_STATS=1 RAY_USAGE_STATS_ENABLED=0
WORKDIR /home/vllm
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=10s --start-period=15m CMD ["python", "-Ic", \
    "import os, urllib.request as u; u.build_opener(u.ProxyHandler({})).open(os.environ['HEALTH_URL'])"]
ENTRYPOINT ["sh", "-c", "exec $SERVER \"$@\"", "serve"]

# The dependencies. The index's address and credentials exist only during this step.
# The lock is whole but for vLLM, which --no-deps keeps ray[llm] from fetching.
COPY requirements.txt /opt/vllm/requirements.txt
RUN --mount=type=bind,source=uv,target=/run/uv \
    --mount=type=secret,id=index --mount=type=secret,id=NETRC \
    --mount=type=secret,id=SSL_CERT_FILE --mount=type=secret,id=SSL_CLIENT_CERT \
    . /run/secrets/index \
    && /run/uv pip install --python /opt/vllm --no-config --no-cache --compile-bytecode \
        --no-deps --require-hashes --only-binary :all: -r /opt/vllm/requirements.txt

# The CUDA toolkit, where the lock has nvcc and the base has none.
COPY cuda_toolkit.py /opt/vllm/cuda_toolkit.py
RUN python /opt/vllm/cuda_toolkit.py /opt/vllm/cuda

# The wheel. Its hash is an argument because buildah's cache ignores mounted files.
ARG WHEEL_SHA256
RUN --mount=type=bind,source=uv,target=/run/uv --mount=type=bind,source=wheel,target=/run/wheel \
    echo "$WHEEL_SHA256" /run/wheel/*.whl | sha256sum --check \
    && /run/uv pip install --python /opt/vllm --no-config --no-cache --no-index /run/wheel/*.whl \
    && python -m compileall -q -j 0 /opt/vllm/lib/python3*/site-packages/vllm

ARG BASE_NAME BASE_DIGEST VERSION UPSTREAM_VERSION REVISION SERIES_DIGEST
LABEL org.opencontainers.image.title="vLLM, patched" \
    org.opencontainers.image.licenses=Apache-2.0 \
    org.opencontainers.image.version=$VERSION \
    org.opencontainers.image.revision=$REVISION \
    org.opencontainers.image.base.name=$BASE_NAME \
    org.opencontainers.image.base.digest=$BASE_DIGEST \
    vllm-patches.upstream-version=$UPSTREAM_VERSION \
    vllm-patches.series-digest=$SERIES_DIGEST \
    vllm-patches.wheel-sha256=$WHEEL_SHA256
USER 10001:0
