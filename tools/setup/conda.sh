# shellcheck shell=bash
# What neither Debian nor PyPI has in a usable build comes from conda-forge, through whichever conda
# client the machine has. None of it is needed to run a model.

LLAMA_CPP=$CACHE/llama.cpp
NCCL_KEPLER=$CACHE/nccl-cuda-11.8

conda_client() { command -v micromamba || command -v mamba || command -v conda; }

# conda_create ARGUMENT... FOLDER
conda_create() {
  local folder=${*: -1} arguments=("${@:1:$#-1}")
  say "fetching ${arguments[-1]} into $folder (once)"
  "$(conda_client)" create --yes --quiet --override-channels -c conda-forge -p "$folder" "${arguments[@]}" >&2 ||
    fail "could not fetch ${arguments[-1]} from conda-forge; check the network and the free space in $CACHE"
}

# want_from_conda FOLDER WITHOUT_IT [OPTION...] PACKAGE: if it cannot be had, says WITHOUT_IT and goes on.
want_from_conda() {
  local folder=$1 without_it=$2
  shift 2
  if conda_client >/dev/null; then
    provide "$folder" "$*" conda_create "$@" || say "until that works, $without_it"
  elif [[ ! -f $folder/.complete ]]; then
    say "found none of micromamba, mamba and conda; until one is installed, $without_it"
  fi
}

# The independent reference of the cross-check tests.
want_llama_cpp() {
  want_from_conda "$LLAMA_CPP" "the comparisons with llama.cpp are skipped" 'llama.cpp=9222=cpu_*'
}

# A build of NCCL that still carries Kepler code.
want_kepler_nccl() {
  want_from_conda "$NCCL_KEPLER" "--comm nccl needs an NCCL for CUDA 11 on LD_LIBRARY_PATH" \
    --no-deps nccl=2.27.3.1=h03a54cd_0
}
