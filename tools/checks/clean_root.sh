#!/usr/bin/env bash
# Tries the last commit as a new user would, in bare Debian roots, so that a missing set-up step shows.
# Needs root. The roots share this machine's ccache and models, and keep their downloads for the next run.
#
#   tools/checks/clean_root.sh [--quick] CASE...
#
#   start      Debian 12 without CUDA: tools/start.sh
#   test       the same: tools/test.sh
#   packages   builds the .deb and the .tar.gz in one Debian 12, and uses them in another
#   portable   builds the K80's tarball in one Debian 11, and uses it in another that has nothing
#   portable12 the same for Pascal, with CUDA 12
#
# These run tools/start.sh with a mock driver. --quick compiles a kernel and the CUDA host code in place of the program.
#
#   k80        Debian 11 with a K80 and no toolkit
#   m40s       Debian 13 with two M40s and no toolkit
#   p40s       Debian 13 with two P40s and CUDA 13
#   display    Debian 13 with two RTX 3090s, a GT 1030 and CUDA 13
#   apt        Debian 13 with two RTX 3090s and the toolkit that apt installs
#   rtx5090    Debian 12 with an RTX 5090 and no toolkit

# shellcheck source=tools/setup/all.sh
. "$(dirname "$(readlink -f "$0")")/../setup/all.sh"

ROOTS=$CACHE/roots
CUDA13=$ROOTS/cuda-13.0
MODELS=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
QUESTION='run hf:HuggingFaceTB/SmolLM2-135M-Instruct -p "What is the capital of France?" --temp 0 -n 16'

bootstrap() {
  say "installing Debian $1 into $2 (once)"
  debootstrap --variant=minbase "$1" "$2" >"$2.log" 2>&1 || fail "debootstrap failed; see $2.log"
}

# new_root SUITE [TEMPLATE]: makes `inside` use a fresh copy, which trusts the certificates that this machine does.
new_root() {
  suite=$1
  provide "$ROOTS/$suite" minbase bootstrap "$suite"
  rm -rf --one-file-system "$work/root"
  root=$work/root
  cp -a "${2:-$ROOTS/$suite}" "$root"
  # The portable toolchain is the same in every root, so ccache serves them all.
  [[ $suite == bookworm ]] && downloads=$ROOTS/system-cache || downloads=$ROOTS/portable-cache
  mkdir -p "$root/usr/local/share" "$downloads"
  [[ ! -d /usr/local/share/ca-certificates ]] || cp -rL /usr/local/share/ca-certificates "$root/usr/local/share"
  mounts=()
}

new_root_with_clone() {
  new_root "$@"
  git clone --quiet "file://$ROOT" "$root/root/tandem"
}

# inside SCRIPT: runs it in /root, with only those variables that the network and ccache need.
inside() {
  local name variables=(HOME=/root PATH=/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin DEBIAN_FRONTEND=noninteractive)
  for name in $(compgen -e | grep -iE '_proxy$|^HF_HUB_|^PIP_CERT$|^CMAKE_BUILD_PARALLEL_LEVEL$'); do
    variables+=("$name=${!name}")
  done
  # ccache tells locales apart, and Debian 12 has this machine's compiler.
  for name in LANG LC_ALL LC_CTYPE LC_MESSAGES; do
    [[ $suite != bookworm || ! -v $name ]] || variables+=("$name=${!name}")
  done
  say "in $suite: $1"
  env -i "${variables[@]}" bwrap --die-with-parent --unshare-pid --cap-add ALL --bind "$root" / \
    --dev /dev --proc /proc --ro-bind /sys /sys --ro-bind /etc/resolv.conf /etc/resolv.conf \
    --ro-bind /etc/hosts /etc/hosts --bind "$work/out" /out --bind "$downloads" /root/.cache/tandem \
    --bind "$(ccache --get-config cache_dir)" /root/.cache/ccache --bind "$MODELS" /root/.cache/huggingface \
    "${mounts[@]}" --chdir /root bash -euo pipefail -c "$1" </dev/null
}

answers() {
  local reply
  reply=$(inside "$1") || fail "in $suite, this failed: $1"
  echo "$reply"
  [[ $reply == *Paris* ]] || fail "in $suite, this gave a wrong answer: $1"
}

# loads PROGRAM LIBRARY...: the program itself loads these only once it has found a GPU.
loads() {
  local output
  output=$(inside "LD_BIND_NOW=1 LD_PRELOAD=\"${*:2}\" $1 --version 2>&1 >/dev/null") || output+=" (failed)"
  [[ -z $output ]] || fail "in $suite, $1 cannot load ${*:2}: $output"
}

# with_gpus DRIVER GPUS: as MOCK_DRIVER and MOCK_GPUS of mock_driver.cc.
with_gpus() {
  mkdir "$root/mock"
  g++ -shared -fPIC -Wl,--as-needed "$ROOT/tools/checks/mock_driver.cc" -o "$root/mock/libcuda.so.1"
  mounts+=(--setenv LD_LIBRARY_PATH /mock --setenv MOCK_DRIVER "$1" --setenv MOCK_GPUS "$2")
}

with_cuda13() {
  need_from_conda "$CUDA13" cuda-version=13.0 cuda-nvcc-impl cuda-nvtx-dev libcublas-dev
  mounts+=(--ro-bind "$CUDA13" /usr/local/cuda)
}

# starts FOLDER TOOLKIT ARCHITECTURES NCCL: what tools/start.sh must choose. TOOLKIT is its folder's name.
starts() {
  local build=tandem/$1 setting major
  if $quick; then
    # A small program with the real one's library path takes its place.
    inside ". tandem/tools/setup/all.sh; configure_program auto
      compile $build kernels/CMakeFiles/tandem_cuda.dir/{cuda/gemm/rowwise.cu,Unity/unity_whole_cxx.cxx}.o
      path=\$(ninja -C $build -t commands tandem | tail -n 1 | grep -o -e '-Wl,-rpath,[^ ]*')
      eval \${CXX:-g++} tandem/tools/setup/list_gpus.cc -o $build/tandem -ldl \$path"
  else
    answers "tandem/tools/start.sh $QUESTION --dies cpu:2"
  fi
  for setting in "CMAKE_CUDA_COMPILER=.*/$2/bin/nvcc" "CMAKE_CUDA_ARCHITECTURES=$3"; do
    grep -qx -e "-D$setting" "$root/root/$build/options.txt" ||
      fail "in $suite, wanted $setting, and got: $(<"$root/root/$build/options.txt")"
  done
  major=$(inside "\$(sed -n 's/^-DCMAKE_CUDA_COMPILER=//p' $build/options.txt) --version" |
    sed -n 's/.*release \([0-9]*\).*/\1/p')
  loads "$build/tandem" "libcublas.so.$major" "libnccl.so.$4"
}

case_start() {
  new_root_with_clone bookworm
  answers tandem/tools/start.sh
}

case_test() {
  new_root_with_clone bookworm
  inside tandem/tools/test.sh
}

case_packages() {
  new_root_with_clone bookworm
  inside 'tandem/tools/package.sh --cpu | xargs cp -t /out'
  new_root bookworm
  inside 'apt-get -qq update && apt-get -qq install --no-install-recommends /out/*-cpu-*.deb >/dev/null'
  answers "tandem $QUESTION"
  inside 'apt-get -qq remove tandem >/dev/null; mkdir "a b" && tar -xf /out/*-cpu-*.tar.gz -C "a b"'
  answers "'a b'/*/bin/tandem $QUESTION"
}

# portable_tarball_runs CUDA_MAJOR [CAPABILITY,...]
portable_tarball_runs() {
  new_root_with_clone bullseye
  inside "tandem/tools/package.sh --portable ${2:-} | xargs -I {} mv {} /out/portable.tar.gz"
  new_root bullseye
  inside 'tar -xf /out/portable.tar.gz'
  loads 'tandem-*/bin/tandem' "libcublas.so.$1" libnccl.so.2
  answers "HF_HUB_OFFLINE=1 tandem-*/bin/tandem $QUESTION"
  inside 'apt-get -qq update && apt-get -qq install --no-install-recommends ca-certificates >/dev/null'
  answers "HF_HOME=/root/models tandem-*/bin/tandem $QUESTION"
}

case_portable() { portable_tarball_runs 11; }

case_portable12() { portable_tarball_runs 12 61; }

case_k80() {
  new_root_with_clone bullseye
  with_gpus 11040 "37 11 Tesla K80,37 11 Tesla K80"
  starts build-k80 cuda-11.8 37-real 2.22.3
}

case_m40s() {
  new_root_with_clone trixie
  with_gpus 12040 "52 24 Tesla M40,52 24 Tesla M40"
  starts build cuda-12.9 52-real 2.22.3
}

case_p40s() {
  new_root_with_clone trixie
  with_gpus 13000 "61 24 Tesla P40,61 24 Tesla P40"
  with_cuda13
  starts build cuda-12.9 61-real 2.26.5
}

case_display() {
  new_root_with_clone trixie
  with_gpus 13000 "61 2 GT 1030,86 24 RTX 3090,86 24 RTX 3090"
  with_cuda13
  starts build cuda 86-real 2.26.5
}

install_apt_toolkit() {
  new_root trixie
  sed -i 's/ main$/ main contrib non-free/' "$root/etc/apt/sources.list"
  inside 'apt-get -qq update && apt-get -qq install --no-install-recommends nvidia-cuda-toolkit >/dev/null &&
    apt-get clean'
  mv "$root" "$1"
}

case_apt() {
  provide "$ROOTS/trixie-cuda" nvidia-cuda-toolkit install_apt_toolkit
  new_root_with_clone trixie "$ROOTS/trixie-cuda"
  with_gpus 12040 "86 24 RTX 3090,86 24 RTX 3090"
  starts build cuda-apt 86-real 2.26.5
}

case_rtx5090() {
  new_root_with_clone bookworm
  with_gpus 12080 "120 32 RTX 5090"
  starts build cuda-12.9 120-real 2.26.5
}

quick=false
[[ ${1:-} != --quick ]] || { quick=true && shift; }
cases=$(compgen -A function case_ | cut -c6- | xargs)
usage="usage: tools/checks/clean_root.sh [--quick] CASE...; the cases are $cases"
(($#)) || { say "$usage" && exit 2; }
for name; do
  declare -F "case_$name" >/dev/null || { say "unknown case $name; $usage" && exit 2; }
done
((EUID == 0)) || fail "debootstrap needs root; run this with sudo"
need_packages bubblewrap ccache debootstrap g++ git
mkdir -p "$ROOTS" "$MODELS" "$(ccache --get-config cache_dir)"
work=$(mktemp -d -p "$ROOTS")
trap 'rm -rf --one-file-system "$work"' EXIT
mkdir "$work/out"
for name; do
  "case_$name"
  say "$name passed"
done
