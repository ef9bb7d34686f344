# Build from the repository's root: docker build -f docker/Dockerfile .
# Any Debian-like base with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=python:3.12-slim

# A stage of its own, so that an edit of pyproject.toml which changes no dependency installs none again.
FROM ${BASE_IMAGE} AS requirements
ARG EXTRAS=""
COPY pyproject.toml constraints.txt /
RUN python3 -c 'import sys, tomllib; \
project = tomllib.load(open("/pyproject.toml", "rb"))["project"]; \
extras = [line for name in sys.argv[1:] for line in project["optional-dependencies"][name]]; \
print(*project["dependencies"], *extras, "setuptools", sep="\n")' $(echo "$EXTRAS" | tr , " ") >/requirements.txt
# vLLM brings its own torch, which the tested versions would contradict.
RUN case "$EXTRAS" in *vllm*) : >/constraints.txt ;; esac

FROM ${BASE_IMAGE} AS dependencies
# Where this folder holds wheels, they are all that is installed and no index is asked.
ARG WHEELS=docker/wheels
COPY ${WHEELS} /wheels
COPY --from=requirements /requirements.txt /constraints.txt /
RUN python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir --disable-pip-version-check -q -r /requirements.txt -c /constraints.txt \
      $(ls /wheels/*.whl >/dev/null 2>&1 && echo --no-index --find-links /wheels)

FROM dependencies AS package
COPY . /source
RUN /opt/venv/bin/pip install --no-cache-dir --disable-pip-version-check -q --no-index --no-deps --no-build-isolation \
      --root /package /source

FROM ${BASE_IMAGE}
# A Ray head asks cloud metadata addresses who hosts it, unless its HOME holds this file.
RUN useradd --create-home --uid 1000 rollstream \
 && echo 'provider: {type: local}' >/home/rollstream/ray_bootstrap_config.yaml \
 && install -d -o rollstream /data /home/rollstream/.cache
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    RAY_AUTH_MODE=token \
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1
USER rollstream
WORKDIR /data
ENTRYPOINT ["rollstream"]
CMD ["--help"]
COPY --from=dependencies /opt/venv /opt/venv
COPY --from=package /package /
