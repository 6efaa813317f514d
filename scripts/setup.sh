# shellcheck shell=bash
# Sourced by the other scripts, from the repository's root. Each function installs only what is lacking.

BUILD_PACKAGES=(
  g++ cmake ninja-build ccache pkgconf openmpi-bin libopenmpi-dev libcli11-dev libfmt-dev libspdlog-dev
  nlohmann-json3-dev libinih-dev libpcre2-dev libutf8proc-dev libsentencepiece-dev libzip-dev libxxhash-dev
  zlib1g-dev libzstd-dev python3-venv python3-jinja2 ca-certificates
)

need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so see that the equivalents of these are installed: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    dpkg-query -W -f='${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# Puts .venv, with these Python packages in it, first on the PATH. If they are there, pip needs no network.
need_python() {
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  .venv/bin/pip install --quiet --disable-pip-version-check "$@"
  export PATH=$PWD/.venv/bin:$PATH
}

# configure PRESET [CMAKE FLAGS...]. A build folder made by hand keeps its generator.
configure() {
  local preset=$1 folder=build-$1
  shift
  [[ $preset != release ]] || folder=build
  if [[ -f $folder/CMakeCache.txt ]]; then cmake -S . -B "$folder" "$@"; else cmake --preset "$preset" "$@"; fi
}

export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
