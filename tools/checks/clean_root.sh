#!/usr/bin/env bash
# Tries the last commit as a new user would, in bare Debian roots, so that a missing set-up step shows.
# Needs root. The roots share this machine's ccache and models, and keep their downloads for the next run.
#
#   tools/checks/clean_root.sh CASE...
#
#   start      Debian 12 without CUDA: tools/start.sh
#   test       the same: tools/test.sh
#   packages   builds the .deb and the .tar.gz in one Debian 12, and uses them in another
#   portable   Debian 11 with a CUDA toolkit but no conda client: tools/start.sh --k80, then the portable
#              tarball, which must run in another Debian 11 that has nothing

# shellcheck source=tools/setup/all.sh
. "$(dirname "$(readlink -f "$0")")/../setup/all.sh"

ROOTS=$CACHE/roots
MODELS=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
QUESTION='run hf:HuggingFaceTB/SmolLM2-135M-Instruct -p "What is the capital of France?" --temp 0 -n 16'

bootstrap() {
  say "installing Debian $1 into $2 (once)"
  debootstrap --variant=minbase "$1" "$2" >"$2.log" 2>&1 || fail "debootstrap failed; see $2.log"
}

# new_root SUITE: makes `inside` use a fresh copy, which trusts the certificates that this machine does.
new_root() {
  suite=$1
  provide "$ROOTS/$suite" minbase bootstrap "$suite"
  root=$(mktemp -d -p "$work")
  cp -a "$ROOTS/$suite/." "$root"
  mkdir -p "$root/usr/local/share" "$ROOTS/$suite-cache"
  [[ ! -d /usr/local/share/ca-certificates ]] || cp -rL /usr/local/share/ca-certificates "$root/usr/local/share"
  mounts=()
}

new_root_with_clone() {
  new_root "$1"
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
    --ro-bind /etc/hosts /etc/hosts --bind "$work/out" /out --bind "$ROOTS/$suite-cache" /root/.cache/tandem \
    --bind "$(ccache --get-config cache_dir)" /root/.cache/ccache --bind "$MODELS" /root/.cache/huggingface \
    "${mounts[@]}" --chdir /root bash -euo pipefail -c "$1" </dev/null
}

answers() {
  local reply
  reply=$(inside "$1") || fail "in $suite, this failed: $1"
  echo "$reply"
  [[ $reply == *Paris* ]] || fail "in $suite, this gave a wrong answer: $1"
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

case_portable() {
  need_cuda11
  new_root_with_clone bullseye
  mounts=(--ro-bind "$CUDA11" /usr/local/cuda-11.8)
  answers "tandem/tools/start.sh --k80"
  inside 'tandem/tools/package.sh --portable | xargs cp -t /out'
  new_root bullseye
  inside 'tar -xf /out/*-portable-*.tar.gz'
  # The program loads these only once it has found a GPU.
  inside 'LD_BIND_NOW=1 LD_PRELOAD="libcublas.so.11 libnccl.so.2" tandem-*/bin/tandem --version 2>&1 |
    { ! grep -v "^tandem [0-9]"; }'
  answers "HF_HUB_OFFLINE=1 tandem-*/bin/tandem $QUESTION"
  inside 'apt-get -qq update && apt-get -qq install --no-install-recommends ca-certificates >/dev/null'
  answers "HF_HOME=/root/models tandem-*/bin/tandem $QUESTION"
}

usage="usage: tools/checks/clean_root.sh start|test|packages|portable..."
(($#)) || { say "$usage" && exit 2; }
for name; do
  declare -F "case_$name" >/dev/null || { say "unknown case $name; $usage" && exit 2; }
done
((EUID == 0)) || fail "debootstrap needs root; run this with sudo"
need_packages bubblewrap ccache debootstrap git
mkdir -p "$ROOTS" "$MODELS" "$(ccache --get-config cache_dir)"
work=$(mktemp -d -p "$ROOTS")
trap 'rm -rf --one-file-system "$work"' EXIT
mkdir "$work/out"
for name; do
  "case_$name"
  say "$name passed"
done
