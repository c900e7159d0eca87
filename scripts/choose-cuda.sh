# shellcheck shell=bash
# Whether a machine needs the toolkit that scripts/fetch-cuda lays out. scripts/install-deps sources this.

is_at_least() { printf '%s\n' "$2" "$1" | sort -CV; }

# should_fetch_cuda DRIVER CAPABILITY TOOLKIT: the versions of the driver, of the newest card, and of the system's CUDA if
# it has cuDNN. Each may be empty. Where the machine has a GPU that is left unusable, it says why.
should_fetch_cuda() {
  local driver=$1 capability=$2 toolkit=$3 needed=12.5 advice
  [[ -n $driver ]] || return 1
  if is_at_least "$capability" 10.0; then needed=12.8; fi
  # CMake judges whether this toolkit suits the card.
  if is_at_least "$toolkit" $needed; then return 1; fi

  if [[ -n $capability ]] && ! is_at_least "$capability" 7.0; then
    advice="The GPU has compute capability $capability, and remat needs 7.0 or later."
  elif [[ -n $capability ]] && ! is_at_least "$capability" 7.5; then
    advice="CUDA 13 cannot compile for this GPU, of compute capability $capability."
    advice+=" To use it, install a CUDA 12 from 12.5 on, with a cuDNN from 9.0 to 9.10."
  elif ! is_at_least "$driver" 580; then
    advice="There is no CUDA $needed or later with cuDNN 9, and driver $driver is too old for CUDA 13."
    advice+=" To use the GPU, install those, or driver 580 or later."
  else
    return 0
  fi
  echo "Building for the CPU. $advice" >&2
  return 1
}
