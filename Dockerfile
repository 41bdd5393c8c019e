# neuron-hf on AWS's Neuron PyTorch training image. The base must have torch-neuronx 2.14, not the older XLA one.
#   docker build --build-arg BASE_IMAGE=<AWS's image> -t <your image> .
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

COPY . /opt/neuron-hf

# AWS's packages are pinned as they are, so that pip fails rather than replace one.
RUN python -m pip list --format=freeze | grep -iE '^(torch|torch[-_]neuronx|neuronx[-_]cc|nki)==' > /tmp/aws.txt \
 && { grep -qiE '^torch[-_]neuronx==2\.14\.' /tmp/aws.txt || { echo 'BASE_IMAGE needs torch-neuronx 2.14' >&2; exit 1; }; } \
 && python -m pip install --no-cache-dir --constraint /tmp/aws.txt /opt/neuron-hf \
 && rm -r /tmp/aws.txt /opt/neuron-hf/build \
 && neuron-hf --help

# No wrapper of the base's may stand between SIGTERM and the launcher.
ENTRYPOINT []
CMD ["neuron-hf", "--help"]
