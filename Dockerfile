FROM python:3.15-slim
COPY .python-version pyproject.toml README.md /source/
COPY ci/setup.sh /source/ci/
COPY src /source/src
RUN cd /source && UV_NO_CACHE=1 ci/setup.sh /venv \
    && useradd --uid 1000 --create-home cpullm && install -d -o cpullm /cache
ENV PATH=/venv/bin:$PATH HF_HOME=/cache/huggingface CPULLM_CACHE_DIR=/cache/kernels
USER 1000
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["cpullm-ipex"]
CMD ["serve", "HuggingFaceTB/SmolLM2-360M-Instruct", "--host", "0.0.0.0"]
