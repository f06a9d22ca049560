# shellcheck shell=bash
# Matches a CUDA toolkit to this machine's driver and cards. A card is its compute capability, as in 37.

OLDEST_CUDA=11040 # In the driver's notation: 1000 * major + 10 * minor.
OLDEST_CARD=35

build_list_gpus() { mkdir "$1" && g++ "$ROOT/tools/setup/list_gpus.cc" -o "$1/list_gpus" -ldl; }

# Whether the PCI bus has a display or 3D controller by NVIDIA, with or without a driver.
has_nvidia_card() {
  local device
  for device in /sys/bus/pci/devices/*; do
    [[ -r $device/vendor && $(<"$device/vendor") == 0x10de && $(<"$device/class") == 0x03* ]] && return
  done
  return 1
}

installed_toolkits() {
  command -v nvcc || true
  printf '%s\n' /usr/local/cuda/bin/nvcc /opt/cuda/bin/nvcc
  printf '%s\n' /usr/local/cuda-*/bin/nvcc | sort -rV
}

# toolkit_version NVCC: in the driver's notation, or 0 if NVCC does not run.
toolkit_version() {
  if [[ $("$1" --version 2>/dev/null) =~ release\ ([0-9]+)\.([0-9]+) ]]; then
    echo $((BASH_REMATCH[1] * 1000 + BASH_REMATCH[2] * 10))
  else
    echo 0
  fi
}

# architectures NVCC CARD...: prints CMake's list for these cards, and fails if NVCC is too new for one.
# A card that NVCC does not know yet gets PTX, which its driver compiles.
architectures() {
  local known card nearest list=()
  known=$("$1" --list-gpu-code | sed -n 's/^sm_\([0-9]*\)$/\1/p' | sort -n)
  for card in "${@:2}"; do
    nearest=$(awk -v card="$card" '$1 <= card { nearest = $1 } END { print nearest }' <<<"$known")
    case $nearest in
      "") return 1 ;;
      "$card") list+=("$card-real") ;;
      *) list+=("$nearest-virtual") ;;
    esac
  done
  printf '%s\n' "${list[@]}" | sort -uV | paste -sd ';'
}

# suits NVCC DRIVER CARD...: a driver runs any toolkit up to its own major version. DRIVER may be empty.
suits() {
  local version driver=$2
  version=$(toolkit_version "$1")
  ((version >= OLDEST_CUDA && version / 1000 <= ${driver:-$version} / 1000)) &&
    architectures "$1" "${@:3}" >/dev/null
}

# find_toolkit DRIVER CARD...: prints the first installed nvcc that suits, or nothing.
find_toolkit() {
  local nvcc
  while IFS= read -r nvcc; do
    if suits "$nvcc" "$@"; then
      echo "$nvcc"
      return
    fi
  done < <(installed_toolkits)
}

gcc_major_version() { g++ -dumpversion | cut -d. -f1; }

# use_toolkit NVCC CARD...: sets CUDA_OPTIONS. Without cards, third_party/cuda.cmake picks architectures.
use_toolkit() {
  local nvcc=$1
  shift
  CUDA_OPTIONS=("-DCMAKE_CUDA_COMPILER=$nvcc")
  (($# == 0)) || CUDA_OPTIONS+=("-DCMAKE_CUDA_ARCHITECTURES=$(architectures "$nvcc" "$@")")
  # CUDA 11 refuses g++ 12. Only the .cu files need the older one.
  if [[ -z ${CUDAHOSTCXX:-} ]] && (($(toolkit_version "$nvcc") < 12000 && $(gcc_major_version) > 11)); then
    need_packages g++-11
    CUDA_OPTIONS+=(-DCMAKE_CUDA_HOST_COMPILER=g++-11)
  fi
}

# choose_toolchain auto|k80|cpu: fetches what is missing, and sets BUILD and CUDA_OPTIONS.
# shellcheck disable=SC2034  # The callers read them.
choose_toolchain() {
  local mode=$1 answer driver found=() cards=() card nvcc
  BUILD=$ROOT/build
  CUDA_OPTIONS=(-DTANDEM_CUDA=OFF)
  [[ $mode != cpu ]] || return 0

  provide "$CACHE/list_gpus" "$(cksum <"$ROOT/tools/setup/list_gpus.cc")" build_list_gpus
  answer=$(timeout -k 5 120 "$CACHE/list_gpus/list_gpus") ||
    fail "the NVIDIA driver hangs or crashes; check nvidia-smi, or pass --cpu"
  read -r driver answer <<<"$answer"
  read -ra found <<<"$answer"
  for card in "${found[@]}"; do
    if ((card < OLDEST_CARD)); then
      say "leaving out a card of compute capability $card: CUDA 11 starts at $OLDEST_CARD"
    else
      cards+=("$card")
      ((card >= 50)) || mode=k80
    fi
  done
  if [[ -z $driver ]] && has_nvidia_card; then
    say "this machine has an NVIDIA card but no working driver, so models will run on the CPU." \
      "Debian's non-free has nvidia-tesla-470-driver for a K80, and nvidia-driver for newer cards."
  fi
  ((${#cards[@]})) || driver=
  ((${driver:-$OLDEST_CUDA} >= OLDEST_CUDA)) ||
    fail "the NVIDIA driver is too old for CUDA 11.4; install version 470 or later, or pass --cpu"
  if [[ $mode == k80 ]]; then
    BUILD=$ROOT/build-k80
    cards+=(37)
  fi

  if [[ -n ${CUDACXX:-} ]]; then
    suits "$CUDACXX" "$driver" "${cards[@]}" ||
      fail "CUDACXX=$CUDACXX is no nvcc 11.4 or later that suits this driver and these cards" \
        "(${cards[*]:-none}); name another, or unset it"
    nvcc=$CUDACXX
  else
    nvcc=$(find_toolkit "$driver" "${cards[@]}")
  fi
  if [[ -z $nvcc ]]; then
    if ((${#cards[@]} == 0)); then
      say "found no usable NVIDIA card or CUDA toolkit; building for the CPU"
      return
    fi
    need_cuda11
    nvcc=$CUDA11/bin/nvcc
  fi

  use_toolkit "$nvcc" "${cards[@]}"
  if [[ $mode == k80 ]]; then
    want_kepler_nccl
    [[ ! -f $NCCL_KEPLER/.complete ]] || CUDA_OPTIONS+=("-DTANDEM_NCCL_DIR=$NCCL_KEPLER/lib")
  fi
}
