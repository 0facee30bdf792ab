#!/usr/bin/env bash
# Usage: check_release.sh CONDA [newest] [oldest] [git]. `make check-release` runs it.
# Installs what is in dist/, and the last commit, into clean environments outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
conda=$1
shift
unset PYTHONPATH
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

install_newest() {
  uv venv --quiet --python "$checkout/.venv/bin/python" newest
  uv pip install --quiet --python newest/bin/python "$checkout"/dist/*.whl
}

# PyPI's torch is built for CUDA, so the one for the CPU alone comes from conda-forge.
install_oldest() {
  "$conda" create --quiet --yes --override-channels --channel conda-forge --prefix "$PWD/oldest" \
    python=3.10 pytorch-cpu=2.10
  uv pip install --quiet --python oldest/bin/python "$checkout"/dist/*.whl
  oldest/bin/python -c 'import torch; assert torch.__version__ < "2.11" and not torch.version.cuda'
}

# As on a machine with no CUDA toolkit.
install_git() {
  uv venv --quiet --python "$checkout/.venv/bin/python" git
  uv pip install --quiet --python git/bin/python \
    -C cmake.define.CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON \
    "git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
}

# The sdist has the committed files and no others.
diff <(git -C "$checkout" ls-files | sort) \
  <(tar --list --file "$checkout"/dist/*.tar.gz | cut -d/ -f2- | grep -v -x PKG-INFO | sort)

for environment; do
  "install_$environment"
  "$environment/bin/python" -c 'import torchkeel; assert torchkeel._native.build_info().with_cuda'
  # With nothing else on PATH, so with no compiler.
  for command in doctor demo; do PATH=$PWD/$environment/bin torchkeel "$command"; done
  echo "== $environment passed, $SECONDS s from the start"
done
