#!/usr/bin/env bash
# Builds Lockstep and runs its tests. Once their tools are installed, they need no network. Arguments go to CMake.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh

need_packages "${BUILD_PACKAGES[@]}" libgtest-dev libgmock-dev librapidcheck-dev libboost-context-dev \
  dpkg-dev iproute2 jq make patchelf
need_python pytest pytest-xdist huggingface_hub 'importlib_metadata>=7' jinja2 'tokenizers<1'
# What the tests compare with, and the harness that they run. None needs PyTorch.
need_python 'transformers>=5.27,<6' sentencepiece protobuf openai 'lm_eval>=0.4.13,<0.5' requests
need_python 'jsonschema[format-nongpl]' 'pydantic>=2' numpy safetensors 'pyarrow>=14' pandas tqdm
old_hub=.venv/huggingface_hub-0.36  # The last that transformers 4 takes.
[[ -d $old_hub ]] || need_python --no-deps --target "$old_hub" 'huggingface_hub==0.36.*'
need_python --no-deps nvidia-cutlass==4.2.0.0  # Only for its headers.
cute=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/cutlass_library/source/include
configure release -DLOCKSTEP_BUILD_TESTS=ON -DLOCKSTEP_CUTE_INCLUDE_DIR="$cute" "$@"
cmake --build build
[[ ! -f build/lib/liblockstep_cuda.so ]] || need_python nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm
ctest --test-dir build --output-on-failure -j "$(nproc)"
pytest -q -rs -n "$(nproc)" --maxprocesses 8 --dist worksteal
