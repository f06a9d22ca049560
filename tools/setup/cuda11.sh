# shellcheck shell=bash
# CUDA 11.8, the last toolkit that compiles for Kepler, unpacked from Debian 12's non-free packages.
# They are not installed: they depend on driver 520 or later, which would displace the K80's 470.

CUDA11=$CACHE/cuda-11.8

cannot_fetch_cuda11() {
  fail "found no working CUDA 11.4 to 11.8, and can fetch one only on Debian 12 for x86-64. Download the" \
    "runfile of 11.8.0 from NVIDIA's CUDA Toolkit Archive, and install it without its driver, which has dropped" \
    "the K80: sudo sh cuda_11.8.0_520.61.05_linux.run --silent --toolkit --override. If it goes elsewhere" \
    "than /usr/local, set CUDACXX to its nvcc. Or make the portable tarball on another machine: see docs/k80.md."
}

can_fetch_cuda11() { [[ $(uname -m) == x86_64 && $(distribution) == "debian 12" ]]; }

# Prints a sources.list line for bookworm's non-free part of each mirror that serves this machine's
# bookworm main.
non_free_sources() {
  # shellcheck disable=SC2016  # apt expands these.
  apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' |
    awk '$2 == "bookworm" && $3 == "main" { print "deb", $1, "bookworm non-free" }' | sort -u
}

# download_cuda11 FOLDER: uses package lists of its own, so the system's stay as they are.
download_cuda11() {
  local work=$1
  mkdir -p "$work"/{lists/partial,cache,none}
  non_free_sources >"$work/cuda.list"
  [[ -s $work/cuda.list ]] || cannot_fetch_cuda11
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/cuda.list" -o "Dir::Etc::SourceParts=$work/none"
    -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update >&2 || say "a mirror has no non-free part; trying the others"
  (cd "$work" &&
    "${apt[@]}" download nvidia-cuda-toolkit nvidia-cuda-dev libcudart11.0 libcublas11 libcublaslt11 >&2) ||
    fail "could not download CUDA 11.8; check the network, and that 3 GB are free in $CACHE"
}

# Debian scatters the toolkit over /usr. This gathers it in NVIDIA's layout, which CMake and clang expect.
unpack_cuda11() {
  local prefix=$1 work=$1/work deb
  can_fetch_cuda11 || cannot_fetch_cuda11
  say "fetching CUDA 11.8 into $prefix (1.1 GB, once)"
  download_cuda11 "$work"
  for deb in "$work"/*.deb; do
    dpkg-deb --fsys-tarfile "$deb" |
      tar -x -C "$work" --exclude 'libcu[fsrb]*_static*.a' --exclude 'libnpp*'
  done

  local private=$work/usr/lib/nvidia-cuda-toolkit libraries=$work/usr/lib/x86_64-linux-gnu
  mkdir -p "$prefix"/{bin,lib64,nvvm/bin}
  mv "$private"/bin/{nvcc,crt} "$prefix/bin"
  mv "$work"/usr/bin/{ptxas,nvlink,fatbinary,cudafe++,bin2c,cuobjdump,nvdisasm,nvprune,cu++filt} "$prefix/bin"
  mv "$private/bin/cicc" "$prefix/nvvm/bin"
  mv "$private/libdevice" "$prefix/nvvm"
  mv "$work/usr/include" "$prefix"
  mv "$libraries"/{libcudart*,libcublas*,libcudadevrt.a,libculibos.a,stubs} "$prefix/lib64"
  cat >"$prefix/bin/nvcc.profile" <<'PROFILE'
TOP = $(_HERE_)/..
PATH += $(TOP)/nvvm/bin:$(_HERE_):
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64/stubs" "-L$(TOP)/lib64"
PROFILE
  rm -rf "$work"
}

need_cuda11() { provide "$CUDA11" "11.8" unpack_cuda11; }
