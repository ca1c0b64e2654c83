# svcil with CUDA 13 and cuML. pip installs the CUDA libraries; the host needs only the driver and
# NVIDIA's container toolkit. From the root of a clone:
#   docker build --file launch/Dockerfile --tag svcil .
#   docker run --gpus all --stop-timeout 120 --volume "$PWD/out:/out" svcil
FROM python:3.14-slim

COPY pyproject.toml README.md /src/
COPY svcil_jax /src/svcil_jax
COPY configs /src/configs
RUN pip install --no-cache-dir '/src[cuda,cuml]'

# Data sets, backbones and compiled programs persist in the mounted volume.
ENV XDG_CACHE_HOME=/out/cache
WORKDIR /out
ENTRYPOINT ["svcil"]
CMD ["--config", "cifar100/t10", "--config", "recipe/paper", "--method", "svcil_paper", "--svm.backend", "cuml"]
