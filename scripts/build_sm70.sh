#!/usr/bin/env bash
# Sets up, then compiles the kernels for a V100. Needs no GPU and no CUDA toolkit.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname -- "$(readlink -f -- "$0")")/setup.sh"
exec "$venv/bin/v41" build --arch sm_70 "$@"
